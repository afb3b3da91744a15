"""What is trained is what the user gave: whole captions, ComfyUI's tokens, and the trigger."""

from pathlib import Path

import pytest
import torch

from train_utils import TrainingError
from train_utils.batches import PromptData, ValidationInput
from train_utils.options import parse_options

from .support import AS_A_REAL_MODEL, base_model, encoded, flags_for, load_data, metrics, script, train
from .test_folders import write
from .test_subsets import folder, with_subsets

pytestmark = pytest.mark.quick


def of_chunks(count):
    """A caption that needs so many chunks. `red` and `blue` are one token each for the pocket model."""
    return "red " * (75 * count - 20) + "blue"


def with_lengths(*counts):
    images = folder("set", len(counts))
    for number, count in enumerate(counts):
        (images / f"{number}.txt").write_text(of_chunks(count))
    return images


def batches(data, steps=1):
    return [batch for step in range(1, steps + 1) for batch in data.batches(step)]


def test_each_caption_is_read_whole_and_in_no_more_chunks_than_it_needs(capsys):
    data = encoded(with_lengths(1, 2, 3), AS_A_REAL_MODEL)
    lengths = {batch.names[0]: batch.text.states.shape[1] for batch in batches(data, 3)}
    assert lengths == {"0.png": 77, "1.png": 154, "2.png": 231}
    blue = data.tokenizers.ids("blue")[0][0]
    assert all(blue in batch.tokens[0, 0, -1] for batch in batches(data, 3))
    assert "cut" not in capsys.readouterr().err


@pytest.mark.parametrize("extra", ["", "--train_text_encoder", "--shuffle_caption"])
def test_a_captions_loss_and_gradient_do_not_depend_on_its_batch(extra):
    images = with_lengths(1, 2, 3, 4, 5)
    alone = train("lora", images, "alone", f"{extra} --max_train_steps 2 --gradient_accumulation_steps 5")
    together = train("lora", images, "together", f"{extra} --max_train_steps 2 --train_batch_size 5")
    for name in ("loss", "grad_norm"):
        assert metrics(together, name) == pytest.approx(metrics(alone, name), rel=1e-4)


@pytest.mark.parametrize(
    ("counts", "extra", "chunks"),
    [
        ((1, 3), "--train_batch_size 2", [3]),
        ((1, 2, 3), "--train_batch_size 3", [6]),
        ((2, 4, 5), "--train_batch_size 3", [2, 4, 5]),
        ((4, 5), "--train_batch_size 2 --fused_backward --max_grad_norm 0", [20]),
        ((1, 3), "--train_batch_size 2 --max_token_length 150", [2]),
        ((2, 3), "--train_batch_size 2 --merge_token_chunks", [3]),
        ((1,), f"--caption_prefix '{'red ' * 15}' --caption_suffix '{'red ' * 15}'", [2]),
    ],
)
def test_the_memory_plan_is_for_the_widest_batch(counts, extra, chunks):
    data = encoded(with_lengths(*counts), extra)
    assert sorted(batch.tokens.shape[2] for batch in batches(data)) == chunks
    widths = [batch.text.states.shape[1] for batch in batches(data)]
    assert data.largest_batch().text.states.shape[:2] == (len(counts), max(widths))
    assert data.largest_batch().tokens.shape[2] == max(chunks)
    assert data.accumulates == (len(chunks) > 1)


def test_wildcards_are_counted_as_they_are_chosen():
    data = encoded(write({"0.png": None, "0.txt": f"{{red|{of_chunks(2)}}}"}), "--caption_wildcards")
    assert {batch.text.states.shape[1] for batch in batches(data, 12)} == {77, 154}
    assert data.largest_batch().text.states.shape[:2] == (1, 154)


def test_a_caption_past_the_limit_is_cut_only_on_request():
    images = with_lengths(1, 13)
    with pytest.raises(TrainingError, match="may have 900 tokens, and there are more in: 1.png"):
        encoded(images, AS_A_REAL_MODEL)
    assert encoded(images, f"{AS_A_REAL_MODEL} --max_token_length 75").summary["cut captions"] == ["1.png"]


def test_prompts_without_images_are_read_whole_and_keep_the_batchs_shape():
    opts = parse_options(script("slider").Options, flags_for("slider", "", "out"))
    data = PromptData(opts, base_model(opts), [{"prompt": "red", "positive": of_chunks(2)}])
    data.encode()
    (batch,) = batches(data)
    assert batch.text.states.shape == batch.prompted(of_chunks(2)).text.states.shape == (1, 154, 64)
    assert torch.equal(batch.text.states[:, :77], batch.text.states[:, 77:])
    assert data.largest_batch().text.states.shape[:2] == (1, 154)


def test_a_short_validation_prompt_is_repeated_beside_a_long_negative_one(data):
    found = load_data(data, validation_inputs=[ValidationInput(of_chunks(2), negative_prompt=of_chunks(3))])
    prompt, negative = (found.tokenizers(*pair) for pair in found.prompts[0].texts(found.tokenizers))
    assert torch.equal(prompt, found.tokenizers(of_chunks(2), 2).repeat(1, 3, 1))
    assert torch.equal(negative, found.tokenizers(of_chunks(3), 3).repeat(1, 2, 1))


@pytest.mark.parametrize(("extra", "has_backslash"), [("", False), ("--keep_backslashes", True)])
def test_an_escaped_bracket_is_a_bracket_in_captions_and_prompts(extra, has_backslash):
    text = r"saber \(fate\), a\b"
    data = encoded(write({"0.png": None, "0.txt": text}), extra, validation_inputs=[ValidationInput(text)])
    expected = data.tokenizers.pair[0](text if has_backslash else r"saber (fate), a\b", padding="max_length").input_ids
    assert batches(data)[0].tokens[0, 0, 0].tolist() == expected
    assert data.tokenizers(*data.prompts[0].texts(data.tokenizers)[0])[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("caption", "extra"),
    [
        ("a [trigger] toy", ""),
        ("a toy", "--caption_prefix [trigger]"),
        ("a toy", "--validation_prompt 'a [trigger]'"),
        ("a toy", "--validation_prompt 'a toy --n [trigger]'"),
    ],
)
def test_the_placeholder_is_never_read_as_a_word(caption, extra):
    images = write({"0.png": None, "0.txt": caption})
    with pytest.raises(TrainingError, match=r"\[trigger\].*--trigger_word replaces it"):
        load_data(images, extra)
    data = load_data(images, f"{extra} --trigger_word sks")
    assert "[" not in " ".join([*data.captions(), *(prompt.text + prompt.negative for prompt in data.prompts)])


@pytest.mark.parametrize(
    ("captions", "lacking"),
    [(["a dog", "a dog"], "0.png, 1.png"), (["a sks dog", "a dog asks"], "1.png"), (["", "a dog"], "1.png")],
)
def test_captions_that_lack_the_instance_prompt_stop_the_run(captions, lacking):
    images = write({"0.png": 1, "1.png": 2, "0.txt": captions[0], "1.txt": captions[1]})
    with pytest.raises(TrainingError, match=f"lacks its words: {lacking}. .*--trigger_word"):
        load_data(images, "--instance_prompt 'a sks dog'")
    data = load_data(images, "--instance_prompt 'a sks dog' --trigger_word sks")
    assert all("sks" in caption.replace(",", "").split() for caption in data.captions())


@pytest.mark.parametrize(("caption", "extra"), [("dog, SKS, asleep", ""), ("a dog", "--caption_prefix sks")])
def test_the_instance_prompts_words_may_stand_anywhere(caption, extra):
    data = load_data(write({"0.png": None, "0.txt": caption}), f"--instance_prompt 'a photo of sks dog' {extra}")
    assert data.examples[0].captions == (caption,)


def test_each_subset_is_held_to_its_own_instance_prompt():
    folder("dogs", 1, caption="sks dog, asleep"), folder("cats", 1, caption="a cat")
    dogs, cats = "train_data_dir = 'dogs'; instance_prompt = 'sks dog'", "train_data_dir = 'cats'"
    with pytest.raises(TrainingError, match="'zwx cat' is not trained with 1 image .*: cats/0.png"):
        load_data("", with_subsets(dogs, f"{cats}; instance_prompt = 'zwx cat'"))
    data = load_data("", with_subsets(dogs, f"{cats}; instance_prompt = 'zwx cat'; trigger_word = 'zwx'"))
    assert set(data.captions()) == {"sks dog, asleep", "zwx, a cat"}


def test_regularization_images_never_take_the_subjects_prompt():
    def class_captions(table, extra=""):
        flags = with_subsets("train_data_dir = 'mine'", f"regularization = true; {table}")
        data = load_data("", f"{flags} --instance_prompt 'a sks dog' --trigger_word sks {extra}")
        return {caption for example in data.regularization for caption in data.loader.captions_of(example)}

    folder("mine", caption=""), folder("others", caption=""), folder("reg/1_dog", caption="")
    with pytest.raises(TrainingError, match="a regularization subset needs caption files or its own instance_prompt"):
        class_captions("train_data_dir = 'others'")
    assert class_captions("train_data_dir = 'others'; instance_prompt = 'a dog'") == {"a dog"}
    assert class_captions("train_data_dir = 'reg'") == {"dog"}
    assert class_captions("train_data_dir = 'others'", "--tolerate inherited_prompt") == {"a sks dog"}
    with pytest.raises(TrainingError, match="class images never get the trigger word"):
        class_captions("train_data_dir = 'others'; instance_prompt = 'a [trigger] dog'")


def test_a_missing_prompts_file_is_not_drawn_as_a_prompt(data):
    flag = "--validation_prompt 'my files/sample prompts.TXT'"
    with pytest.raises(TrainingError, match="sample prompts.TXT: there is no such file"):
        load_data(data, flag)
    assert load_data(data, f"{flag} --tolerate path_as_prompt").prompts[0].text == "my files/sample prompts.TXT"
    write({"sample prompts.TXT": "a toy"}, "my files")
    assert load_data(data, flag).prompts[0].text == "a toy"


@pytest.mark.parametrize(
    ("extra", "inputs"),
    [
        ("--validation_size 8200x8200", None),
        ("--validation_size 64x10000", None),
        ("--validation_prompt 'a --h 8200'", None),
        ("--validation_prompt p.json", None),
        ("", [ValidationInput("a", size=(8200, 64))]),
    ],
)
def test_a_sample_images_size_has_the_stated_limit(extra, inputs, data):
    Path("p.json").write_text('[{"prompt": "a", "width": 8200}]')
    with pytest.raises(TrainingError, match="must be at most 8,192"):
        load_data(data, extra, validation_inputs=inputs)
