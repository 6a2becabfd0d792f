"""A Seq2SeqTrainer script in fp16, on a small T5 that overflows as flan-t5 does. It learns to copy.

With `from transformers import Seq2SeqTrainer` on a GPU, every step would be skipped.
"""

import tempfile

import torch
from transformers import Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration

from surefoot.integrations.transformers import Seq2SeqTrainer  # the one line that changes


def main():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 1}
    config = T5Config(vocab_size=12, decoder_start_token_id=0, dropout_rate=0, **sizes)
    model = T5ForConditionalGeneration(config)
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, 12, (544, 1))]

    with tempfile.TemporaryDirectory() as folder:
        arguments = Seq2SeqTrainingArguments(
            folder,
            fp16=True,
            learning_rate=1e-2,
            per_device_train_batch_size=16,
            num_train_epochs=1,
            logging_steps=8,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Seq2SeqTrainer(model, arguments, train_dataset=rows[32:], eval_dataset=rows[:32])
        trainer.train()
        print(f"The dev loss is {trainer.evaluate()['eval_loss']:.3f}.")


if __name__ == "__main__":
    main()
