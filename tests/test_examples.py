"""Each example learns, in a short run."""

import math
import unicodedata

import force_field
import padded_sequences
import pytest
import recurrent_policy
import spiking_network
from helpers import NeedsFlax

cora, language_model, recurrent_ppo = map(NeedsFlax, ("cora", "language_model", "recurrent_ppo"))
TEXT = "the quick brown fox jumps over the lazy dog, naïvely.\n" * 60


@pytest.mark.parametrize("cell", ["lstm", "egru", "slstm", "dynamic-conv"])
def test_language_model(cell, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    sizes = ["--steps=150", "--hidden=48", "--depth=1", "--batch=8", "--length=24"]
    loss = language_model.main([str(tmp_path / "text.txt"), f"--cell={cell}", "--implementation=kernel", *sizes])
    assert loss < math.log(len(set(TEXT))) / 2
    assert ("Silent units" in capsys.readouterr().out) == (cell == "egru")


def test_text_as_other_systems_save_it(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(unicodedata.normalize("NFD", TEXT), encoding="utf-8-sig", newline="\r\n")
    assert language_model.read_text(path) == TEXT
    path.write_text(TEXT, encoding="utf-16")
    with pytest.raises(SystemExit, match="as UTF-8"):
        language_model.read_text(path)


@pytest.mark.parametrize("model", ["gcn", "sage", "gat"])
def test_cora(model):
    assert cora.main([f"--model={model}", "--epochs=60"]) > 0.7


def test_recurrent_ppo():
    assert recurrent_ppo.main(["--implementation=kernel"]) > 0.9


def test_a_force_field():
    assert force_field.main() < 0.15


def test_padded_sequences():
    assert padded_sequences.main() > 0.9


def test_a_spiking_network():
    assert spiking_network.main(["--implementation=kernel"]) > 0.9


def test_a_policy_acts_and_trains_on_the_same_outputs():
    reward, difference = recurrent_policy.main()
    assert reward > 0.9
    assert difference < 1e-4
