"""TensorFlow's side of `benchmarks.rlds`. It runs in an environment with tensorflow-cpu and tensorflow-datasets.

python benchmarks/rlds_tfds.py write-kinds FOLDER            one dataset with every kind of feature
python benchmarks/rlds_tfds.py write-frames FOLDER NPY COUNT 40-step episodes of these 256x256 frames, as JPEG
python benchmarks/rlds_tfds.py dump FOLDER SPLIT COUNT default|accurate JSON
                                                             the first episodes, by either JPEG decoder
python benchmarks/rlds_tfds.py time FOLDER BUFFER            samples a second of shuffled epochs
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

STEPS = 40
BATCH = 32
EPISODES_IN_A_SHARD = 50

kinds = tfds.features
random = np.random.default_rng(0)


def write(folder, features, splits, episodes_in_a_shard):
    Path(folder).mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("made", tfds.core.Version("1.0.0"), folder, "made")
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, episodes_in_a_shard)
    writer.initialize_splits(list(splits))
    for split, episodes in splits.items():
        for episode in episodes:
            writer.add_examples({split: [episode]})
    writer.close_all()


def draw(shape, dtype):
    """Draw values from all of a dtype's range. A side that varies gets 1 to 3."""
    shape = [side or random.integers(1, 4) for side in shape]
    if dtype == np.bool_:
        return np.asarray(random.random(shape) < 0.5)
    if np.issubdtype(dtype, np.integer):
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return random.normal(size=shape).astype(dtype)


def make_tensor(shape, dtype, encoding="none"):
    return kinds.Tensor(shape=shape, dtype=dtype, encoding=encoding), lambda: draw(shape, dtype)


def make_image(channels, dtype, encoding=None, stored=None):
    """An image, which may be given as a PNG of other channels and another dtype than it declares."""
    feature = kinds.Image(shape=(16, 24, channels), dtype=dtype, encoding_format=encoding)
    if stored:
        return feature, lambda: tf.image.encode_png(draw((16, 24, stored[0]), stored[1])).numpy()
    return feature, lambda: draw((16, 24, channels), dtype)


def make_sequence(inner):
    return kinds.Sequence(inner[0]), lambda: [inner[1]() for _ in range(random.integers(1, 4))]


def make_dict(members):
    feature = kinds.FeaturesDict({name: member[0] for name, member in members.items()})
    return feature, lambda: {name: member[1]() for name, member in members.items()}


def write_kinds(folder):
    text = (kinds.Text(), lambda: f"lift the café cup {random.integers(9)}")
    dtypes = [
        np.bool_,
        np.uint8,
        np.int16,
        np.int32,
        np.int64,
        np.uint32,
        np.uint64,
        np.float16,
        np.float32,
        np.float64,
    ]
    step = {f"plain_{np.dtype(dtype)}": make_tensor((2, 3), dtype) for dtype in dtypes}
    for encoding in ("none", "bytes", "zlib"):
        step[f"large_{encoding}"] = make_tensor((1100, 2), np.float64, encoding)
        step[f"large_integers_{encoding}"] = make_tensor((60, 50, 3), np.uint8, encoding)
        step[f"depth_{encoding}"] = make_tensor((48, 50), np.float32, encoding)
    for encoding in ("bytes", "zlib"):
        step[f"small_{encoding}"] = make_tensor((3,), np.float64, encoding)
        step[f"points_{encoding}"] = make_tensor((None, 3), np.float32, encoding)
        step[f"patch_{encoding}"] = make_tensor((None, None, 2), np.int32, encoding)
    pictures = {
        "jpeg": make_image(3, np.uint8, "jpeg"),
        "grey_jpeg": make_image(1, np.uint8, "jpeg"),
        "depth_float": make_image(1, np.float32),
        "depth_deep": make_image(1, np.uint16),
        "deep_color": make_image(3, np.uint16),
        "grey_as_color": make_image(3, np.uint8, stored=(1, np.uint8)),
        "alpha_as_color": make_image(3, np.uint8, stored=(4, np.uint8)),
        "color_as_alpha": make_image(4, np.uint8, stored=(3, np.uint8)),
        "color_as_grey": make_image(1, np.uint8, stored=(3, np.uint8)),
        "shallow_as_deep": make_image(1, np.uint16, stored=(1, np.uint8)),
        "deep_as_shallow": make_image(1, np.uint8, stored=(1, np.uint16)),
        **{f"png_{channels}": make_image(channels, np.uint8) for channels in (1, 3, 4)},
    }
    step |= {
        "observation": make_dict(pictures),
        "action": make_dict({"world_vector": make_tensor((3,), np.float32), "open": make_tensor((), np.bool_)}),
        "language_instruction": text,
        "words": (kinds.Tensor(shape=(2,), dtype=np.str_), lambda: [text[1](), ""]),
        "label": (kinds.ClassLabel(num_classes=5), lambda: random.integers(5)),
        "contacts": make_sequence(make_tensor((2,), np.float32)),
        "notes": make_sequence(make_sequence(text)),
    }
    metadata = {
        "file_path": text,
        "success": make_tensor((), np.bool_),
        "goal": make_image(3, np.uint8),
        "waypoints": make_tensor((None, 2), np.float32),
        "tags": make_sequence(text),
        "score": (kinds.Scalar(np.int32, optional=True), lambda: random.choice([None, 3])),
    }
    step_feature, make_step = make_dict(step)
    steps = (kinds.Dataset(step_feature), lambda: [make_step() for _ in range(random.integers(1, 6))])
    features, make_episode = make_dict({"steps": steps, "episode_metadata": make_dict(metadata)})
    write(folder, features, {"train": [make_episode() for _ in range(7)], "val": [make_episode()]}, 3)


def write_frames(folder, path, count):
    images = [tf.image.encode_jpeg(frame).numpy() for frame in np.load(path)]
    vector, make_vector = make_tensor((7,), np.float32)
    observation = {"image": kinds.Image(shape=(256, 256, 3), encoding_format="jpeg"), "state": vector}
    step = {"observation": observation, "action": vector, "language_instruction": kinds.Text()}

    def make_step(number):
        seen = {"image": images[number % len(images)], "state": make_vector()}
        return {"observation": seen, "action": make_vector(), "language_instruction": "lift the cup"}

    episodes = ({"steps": [make_step(STEPS * episode + at) for at in range(STEPS)]} for episode in range(int(count)))
    write(folder, kinds.FeaturesDict({"steps": kinds.Dataset(step)}), {"train": episodes}, EPISODES_IN_A_SHARD)


def flatten(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix.rstrip("/"): tree.to_list() if isinstance(tree, tf.RaggedTensor) else tree.numpy()}
    return {key: value for name in tree for key, value in flatten(tree[name], f"{prefix}{name}/").items()}


def choose_accurate_decoders(feature):
    """Decode JPEG with libjpeg's usual transform. TensorFlow's default is the faster, less accurate one."""
    if isinstance(feature, kinds.Dataset):
        return choose_accurate_decoders(feature.feature)
    if isinstance(feature, kinds.FeaturesDict):
        return {name: chosen for name in feature if (chosen := choose_accurate_decoders(feature[name]))}
    if isinstance(feature, kinds.Image) and feature.encoding_format == "jpeg":
        return tfds.decode.make_decoder()(lambda data, _: tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE"))()
    return None


def dump(folder, split, count, jpeg, target):
    """Save a list of frames, each with every column's dtype and value."""
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    frames = []
    builder = tfds.builder_from_directory(folder)
    decoders = choose_accurate_decoders(builder.info.features) if jpeg == "accurate" else None
    for episode in builder.as_dataset(split, read_config=in_order, decoders=decoders or None).take(int(count)):
        steps = episode.pop("steps")
        for step in steps:
            cells = flatten(step | episode)
            frames.append({name: [str(getattr(cell, "dtype", "object")), cell] for name, cell in cells.items()})
    text = json.dumps(frames, default=lambda value: value.decode() if isinstance(value, bytes) else value.tolist())
    Path(target).write_text(text)


def time_epochs(folder, buffer):
    """Time the usual pipeline, and one that shuffles the JPEGs and decodes them afterwards, in parallel."""
    builder = tfds.builder_from_directory(folder)
    encoded = {"steps": {"observation": {"image": tfds.decode.SkipDecoding()}}}

    def read_steps(decoders):
        episodes = builder.as_dataset("train", shuffle_files=True, decoders=decoders)
        return episodes.flat_map(lambda episode: episode["steps"]).shuffle(int(buffer))

    def decode(step):
        step["observation"]["image"] = tf.io.decode_jpeg(step["observation"]["image"], 3)
        return step

    pipelines = {"usual": read_steps(None), "tuned": read_steps(encoded).map(decode, tf.data.AUTOTUNE, False)}
    rates = {}
    for name, steps in pipelines.items():
        batches = steps.batch(BATCH).prefetch(tf.data.AUTOTUNE)
        rates[name] = []
        for _ in range(2):
            start = time.perf_counter()
            count = sum(len(batch["action"]) for batch in batches)
            rates[name].append(count / (time.perf_counter() - start))
    print(json.dumps(rates))


if __name__ == "__main__":
    commands = {"write-kinds": write_kinds, "write-frames": write_frames, "dump": dump, "time": time_epochs}
    commands[sys.argv[1]](*sys.argv[2:])
