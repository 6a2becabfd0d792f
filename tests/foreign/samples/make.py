"""Writes the checkpoints beside this file. It needs TensorFlow; they are from version 2.22."""

from pathlib import Path

import numpy as np
import tensorflow as tf

HERE, v1 = Path(__file__).parent, tf.compat.v1

with tf.Graph().as_default(), v1.Session() as session:
    for name, shape, axis in (("rows", (140, 1), 0), ("columns", (2, 6), 1)):
        start = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        parts = v1.fixed_size_partitioner(2, axis)
        v1.get_variable(name, initializer=tf.constant(start), partitioner=parts)
    weight = tf.Variable([1.0, 2.0], name="layer/weight")
    tf.Variable(tf.constant([0.5, -3.0], tf.bfloat16), name="brain", trainable=False)
    tf.Variable(["a", "", "é" * 70], name="alphabet", trainable=False)
    v1.train.AdamOptimizer().minimize(tf.reduce_sum(weight), v1.train.get_or_create_global_step())
    session.run(v1.global_variables_initializer())
    v1.train.Saver().save(session, str(HERE / "names"), write_meta_graph=False, write_state=False)


class ThreeShards(tf.train.experimental.ShardingCallback):
    description = "three shards"

    def __call__(self, tensors):
        return [{t.checkpoint_key: {"": t.tensor} for t in tensors[n::3]} for n in range(3)]


model = tf.Module()
model.kernel = tf.Variable([[1.0, 2.0], [3.0, 4.0]])
model.half = tf.Variable(1.5, dtype=tf.float16)
optimizer = tf.keras.optimizers.Adam()
optimizer.build([model.kernel])
root = tf.train.Checkpoint(model=model, optimizer=optimizer, data=iter(tf.data.Dataset.range(3)))
options = tf.train.CheckpointOptions(experimental_sharding_callback=ThreeShards())
root.write(str(HERE / "objects"), options)
