"""The conformance suite, for each way in which the array and record formats are stored."""

import shutil
import zipfile

from support.source_contract import SourceContract
from support.sources.aloha import write_aloha
from support.sources.d4rl import write_d4rl
from support.sources.minari import write_minari
from support.sources.preference import write_preference
from support.sources.replay_buffer import write_replay_buffer, zip_folder
from support.sources.rlds import write_rlds
from support.sources.robomimic import write_robomimic


class TestRobomimic(SourceContract):
    format = "robomimic"

    def write(self, folder):
        return write_robomimic(folder, demos=(10, 1, 2), steps=20)


class TestMinariHdf5(SourceContract):
    format = "minari"

    def write(self, folder):
        return write_minari(folder)


class TestMinariArrow(SourceContract):
    format = "minari"

    def write(self, folder):
        return write_minari(folder, "arrow")


class TestMinariParquet(SourceContract):
    format = "minari"

    def write(self, folder):
        return write_minari(folder, "parquet", jpeg=False)


class TestReplayBufferFolder(SourceContract):
    format = "replay-buffer"

    def write(self, folder):
        return write_replay_buffer(folder)


class TestReplayBufferZippedByHand(SourceContract):
    format = "replay-buffer"

    def write(self, folder):
        sample = write_replay_buffer(folder, zarr_format=3)
        archive = zip_folder(sample.path, folder / "push.zip", "push.zarr/", zipfile.ZIP_DEFLATED)
        shutil.rmtree(sample.path)
        sample.path = sample.fragile = archive
        return sample


class TestPreferenceZarr(SourceContract):
    format = "preference"

    def write(self, folder):
        return write_preference(folder)


class TestPreferenceHdf5(SourceContract):
    format = "preference"

    def write(self, folder):
        return write_preference(folder, hdf5=True)


class TestAloha(SourceContract):
    format = "aloha"

    def write(self, folder):
        return write_aloha(folder, compressed=True)


class TestD4rl(SourceContract):
    format = "d4rl"

    def write(self, folder):
        return write_d4rl(folder)


class TestRlds(SourceContract):
    format = "rlds"

    def write(self, folder):
        return write_rlds(folder)
