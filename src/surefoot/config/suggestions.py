"""Suggest the setting that an unknown name stands for: a typo, or another trainer's name."""

from surefoot.config.schema import Settings
from surefoot.errors import likely_meant

# Each of our settings, with what transformers, Lightning, fairseq, icefall and spaCy call it.
_SYNONYMS = {
    "out": "output output_dir out_dir save_dir exp_dir run_dir default_root_dir checkpoint_dir",
    "seed": "random_seed manual_seed",
    "device": "accelerator use_cpu no_cuda gpu cuda cpu",
    "model.name": "model model_name model_name_or_path model_path pretrained arch",
    "model.dropout": "dropout_rate hidden_dropout_prob",
    "model.init_from": "init_checkpoint finetune_from_model finetune_ckpt warm_start",
    "data.train": "data dataset train_file train_files train_data train_path train_dataset",
    "data.dev": "val valid validation eval validation_file valid_file val_file dev_file eval_file "
    "val_data eval_data eval_dataset valid_path dev_path",
    "train.steps": "max_steps num_steps train_steps total_steps max_update max_iters "
    "num_training_steps",
    "train.epochs": "num_epochs num_train_epochs max_epochs max_epoch n_epochs",
    "train.minutes": "max_time time_limit",
    "train.eval_every": "eval_steps eval_interval eval_frequency val_check_interval valid_interval",
    "train.eval_examples": "max_eval_samples",
    "train.patience": "early_stopping early_stopping_patience",
    "train.average": "ema ema_decay",
    "batch.size": "batch batch_size bs train_batch_size global_batch_size max_tokens "
    "per_device_train_batch_size local_batch_size",
    "batch.micro": "micro_batch micro_batch_size gradient_accumulation_steps grad_accum "
    "accumulate_grad_batches accumulate_gradient update_freq",
    "optim.name": "optim optimizer",
    "optim.lr": "learning_rate learn_rate base_lr peak_lr max_lr initial_lr",
    "optim.schedule": "scheduler lr_schedule lr_scheduler lr_scheduler_type",
    "optim.warmup": "warmup_ratio warmup_steps warmup_updates num_warmup_steps lr_warmup_steps",
    "optim.clip_norm": "max_grad_norm grad_clip gradient_clip_val clip_grad_norm max_norm "
    "gradient_clipping",
    "optim.weight_decay": "wd",
    "precision.dtype": "precision mixed_precision amp fp16 use_fp16 bf16 torch_dtype",
    "memory.limit": "memory max_memory",
    "checkpoints.every": "save_steps save_every save_every_n save_interval every_n_train_steps "
    "checkpoint_interval",
    "checkpoints.keep_last": "save_total_limit keep_last_k keep_last_epochs",
    "checkpoints.keep_best": "save_top_k keep_best_checkpoints",
    "parallel.workers": "num_workers world_size nproc nproc_per_node devices gpus num_gpus n_gpu",
    "parallel.threads": "num_threads",
    "options.beam": "beam num_beams beam_size",
    "options.checkpoint_activations": "checkpoint_activations gradient_checkpointing",
    "options.label_smoothing": "label_smoothing label_smoothing_factor",
    "options.max_source_length": "max_source_length",
    "options.max_target_length": "max_target_length",
    "options.metric": "metric metric_for_best_model",
    "options.prefix": "prefix source_prefix",
    "options.source_language": "source_language source_lang src_lang",
    "options.target_language": "target_language target_lang tgt_lang",
}
_SETTING_OF = {name: key for key, names in _SYNONYMS.items() for name in names.split()}
# Where another trainer's value would mean something else here.
CAVEATS = {
    "batch.size": "It is for all workers together, in the task's unit: tokens or seconds of audio.",
    "batch.micro": "Gradients are accumulated over micro-batches of that size, up to batch.size.",
    "optim.warmup": "It is a fraction of training, such as 0.05.",
    "precision.dtype": "It is fp32, bf16 or fp16.",
    "parallel.workers": "It counts training processes, not data-loading processes.",
    "device": "It is auto, cpu or cuda.",
}
# These say too little without their section: `model.size` is not `batch.size`.
_NEED_THEIR_SECTION = (
    "address beta1 beta2 every index limit merge mode name reduce role size weights".split()
)


def hint_for_setting(name: str) -> str:
    """Return a sentence that suggests a setting for the unknown `name`, or says where to look."""
    if key := setting_meant(name):
        return f"Did you mean {key}? {CAVEATS.get(key, '')}".strip()
    section = name.partition(".")[0]
    if keys := [key for key in Settings().flat() if key.startswith(f"{section}.")]:
        return f"That section has: {', '.join(keys)}."
    return "docs/settings.md lists every setting."


def setting_meant(name: str) -> str | None:
    """Return the one setting that `name` most likely stands for, or None."""
    name, keys = name.lower().replace("-", "_"), list(Settings().flat())
    section, _, last = name.rpartition(".")
    if section == "option":
        return f"options.{last}"
    sections = likely_meant(section, {key.rpartition(".")[0] for key in keys})
    in_section = [key for key in keys if section and key.rpartition(".")[0] in sections]
    known = {key.replace(".", "_"): key for key in keys} | _SETTING_OF
    for key in keys:
        if (word := key.rpartition(".")[2]) not in _NEED_THEIR_SECTION:
            known[word] = key
    for candidates in (
        [key for key in in_section if key.endswith(f".{last}")],
        [known[word] for word in (name.replace(".", "_"), last) if word in known][:1],
        likely_meant(last, in_section),
        [known[word] for word in likely_meant(name.replace(".", "_"), known, {})],
        [known[word] for word in likely_meant(last, known, {})],
    ):
        if len(set(candidates)) == 1:
            return candidates[0]
    return None
