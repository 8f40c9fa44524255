"""The real TensorFlow Datasets, kept off the network."""

import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True
tfds.disable_progress_bar()


def build(root, features, splits, shards=2):
    """Have TFDS make a folder of these rows, in their order. Returns its path."""

    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        name = "toy"

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(rows) for name, rows in splits.items()}

        def _generate_examples(self, rows):
            return enumerate(rows)

    builder = Toy(data_dir=root)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    )
    return str(builder.data_path)


def in_order(folder, split="train", **options):
    """`as_dataset`, with one shard after another."""
    config = tfds.ReadConfig(interleave_cycle_length=1)
    return tfds.builder_from_directory(folder).as_dataset(split, read_config=config, **options)
