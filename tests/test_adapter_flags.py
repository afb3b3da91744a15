"""A flag about the adapter has its effect, or the run stops."""

from pathlib import Path

import pytest

from train_utils import TrainingError
from train_utils.models.adapter_flags import options_from_init_lora
from train_utils.optimization import preparation
from train_utils.options import AdapterOptions

from .support import AS_A_REAL_MODEL, assert_same_bits, run_copy, spy_on_updater, train, weights

ONE_STEP = "--max_train_steps 1"
PLAIN = "--rank 32 --lora_alpha 16"
MIXED = "--rank 6 --lora_alpha 0.3 --lora_targets convolutions --conv_rank 2 --conv_alpha 5 --train_text_encoder"
MIXED += " --rank_pattern attn=3 --alpha_pattern to_k=7 --exclude_pattern to_v"
LOKR = "--adapter_type lokr --lokr_factor 4 --rank 8 --target_pattern mid_block.*to_q"
NO_OPTIONS = ("initial, options=opts)\n    if not", "initial)\n    if not")


@pytest.mark.parametrize(
    ("trained_with", "flags", "named"),
    [
        (PLAIN, "--rank 8", "--rank 8, where it has 32"),
        (PLAIN, "--rank 4", "--rank 4, where it has 32"),  # The default, but given.
        (PLAIN, "--rank 32 --lora_alpha 32", "contradict it: --lora_alpha 32, where it has 16. "),
        (PLAIN, "--adapter_type loha", "--adapter_type loha, where it has lora"),
        (PLAIN, "--use_dora", "--use_dora true, where it has false"),
        (PLAIN, "--lora_targets feedforward", "--lora_targets feedforward, where it has attention"),
        (PLAIN, "--exclude_pattern attn2", "--exclude_pattern leaves out unet.*attn2"),
        (PLAIN, "--target_pattern to_ proj_in", "--target_pattern takes in unet.*proj_in"),
        (PLAIN, "--rank_pattern to_k=2", "--rank_pattern to_k=2, where it has 32"),
        (MIXED, f"{MIXED} --conv_rank 4", "contradict it: --conv_rank 4, where it has 2. "),
        (LOKR, f"{LOKR} --lokr_factor 8", "--lokr_factor 8, where"),
    ],
)
def test_a_flag_that_init_lora_contradicts_is_refused(trained_with, flags, named, data, reference):
    with pytest.raises(TrainingError, match=named):
        train("lora", data, "out", f"--init_lora {reference('lora', trained_with)} {flags}")
    assert not Path("out").exists()


@pytest.mark.parametrize("flags", [PLAIN, MIXED, LOKR])
def test_the_flags_that_made_a_file_also_continue_it(flags, data, reference):
    first = reference("lora", flags)
    assert_same_bits(train("lora", data, "out", f"--init_lora {first} {flags} --learning_rate 0 {ONE_STEP}"), first)


def test_the_files_settings_can_be_recorded_unless_the_flags_describe_a_new_adapter(data, reference, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "lora")
    flags = f"--init_lora {reference('lora', PLAIN)} {ONE_STEP}"
    train("lora", data, "same", flags)
    expected = {"adapter_type": "lora", "use_dora": False, "lora_targets": "attention", "rank": 32, "lora_alpha": 16}
    assert options_from_init_lora(updaters[0].module, AdapterOptions()) == expected

    out = train("lora", data, "more", f"{flags} --train_text_encoder --rank 8")
    ranks = {(key.split(".")[0], len(tensor)) for key, tensor in weights(out).items() if "lora_A" in key}
    assert ranks == {("unet", 32), ("text_encoder", 8), ("text_encoder_2", 8)}
    assert options_from_init_lora(updaters[1].module, AdapterOptions()) == {}


@pytest.mark.parametrize(
    ("edit", "flag"),
    [
        (NO_OPTIONS, "--exclude_pattern to_k"),
        (NO_OPTIONS, "--module_dropout 0.1"),
        (("config, initial, options=opts)", "config)"), "--adapter_init kohya --train_text_encoder"),
        (("add_adapter(unet, ", "(lambda config, *_, **__: unet.add_adapter(config))("), "--rank_pattern to_k=2"),
    ],
)
def test_a_flag_about_layers_that_the_script_ignores_stops_the_run(edit, flag, data):
    with pytest.raises(TrainingError, match=f"ignores {flag.split()[0]}: .*options=opts"):
        run_copy("lora", [edit], data, "out", flag)


def test_without_such_a_flag_a_script_need_not_pass_its_options(data, reference):
    assert_same_bits(run_copy("lora", [NO_OPTIONS], data, "out"), reference())


def test_a_run_that_began_with_ignored_flags_resumes_as_it_began(data, reference, monkeypatch):
    flags = f"--init_lora {reference('lora', PLAIN)} --rank 8 --exclude_pattern to_k --checkpointing_steps 2"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(preparation, "check_adapter_flags", lambda *_, **__: None)
        whole = run_copy("lora", [NO_OPTIONS], data, "whole", flags)
    resumed = run_copy("lora", [NO_OPTIONS], data, "out", f"{flags} --resume_from_checkpoint whole/checkpoint-2")
    assert_same_bits(resumed, whole)


@pytest.mark.parametrize("flag", ["--exclude_pattern atn2", "--rank_pattern atn2=2", "--alpha_pattern atn2=2"])
def test_a_mistyped_pattern_stops_a_real_run(flag, data):
    with pytest.raises(TrainingError, match="atn2 matches no layer"):
        train("lora", data, "out", f"{AS_A_REAL_MODEL} {flag}")
