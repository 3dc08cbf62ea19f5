"""Tiny encoders and data sets, built on demand: the suite needs no network."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch
from hypothesis import settings
from support import build_encoder, generate_aspect_rows, generate_relation_rows, write_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tensors are too small for several threads


@pytest.fixture(scope="session")
def encoder_paths(tmp_path_factory):
    """A tiny encoder's directory for each family, built on first use."""

    class EncoderPaths(dict):
        def __missing__(self, family):
            with torch.random.fork_rng([]):
                self[family] = build_encoder(family, tmp_path_factory.mktemp("encoder") / family)
            return self[family]

    return EncoderPaths()


@pytest.fixture(scope="session")
def tiny_encoder_path(encoder_paths):
    return encoder_paths["bert"]


@pytest.fixture
def relations_directory(tmp_path):
    return write_dataset(tmp_path / "relations", generate_relation_rows)


@pytest.fixture
def aspects_directory(tmp_path):
    return write_dataset(tmp_path / "aspects", generate_aspect_rows)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
