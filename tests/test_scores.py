"""DINOv2's scores on real photos, the choice that follows from them, and both in a run."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from train_utils import TrainingError
from train_utils.evaluation.choice import choose
from train_utils.evaluation.comparison import Column
from train_utils.evaluation.merit import Ranking, is_clear
from train_utils.evaluation.page import Page
from train_utils.evaluation.prompt_judge import PromptJudge
from train_utils.evaluation.scorer import Scorer
from train_utils.evaluation.scores import Embeddings, References, Scores, drift, prompt_following
from train_utils.models.image_embedder import ImageEmbedder, pixels_of
from train_utils.models.judges import Judges
from train_utils.models.prompt_embedder import PromptEmbedder
from train_utils.options import TrainOptions
from train_utils.sampling.prompts import Prompt

from .support import ROOT, assert_same_bits, load_data, metrics, spy_on_updater, train

PHOTOS = ROOT / "tests" / "data" / "photos"
SUBJECTS = {folder.name: sorted(folder.glob("*.jpg")) for folder in sorted(PHOTOS.iterdir()) if folder.is_dir()}
ALTERED = {
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: ImageOps.crop(image, 12),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
}


@pytest.fixture(scope="module")
def embed(dinov2):
    embedder = ImageEmbedder(TrainOptions(score_model=dinov2))

    def embed(images):
        return torch.stack([torch.stack([embedder.whole(image), embedder.subject(image)]) for image in images])

    return embed


def views(embedded):
    return Embeddings(*embedded.unbind(-2))


def scores_of(images, training):
    return Scores.of(views(images[None]), References(views(training)))


@pytest.fixture(scope="module")
def photos(embed):
    return {name: embed(map(Image.open, paths)) for name, paths in SUBJECTS.items()}


@pytest.mark.parametrize("size", [(256, 256), (64, 64), (832, 1216), (500, 333)])
def test_images_are_prepared_as_by_the_models_own_processor(size, dinov2):
    image = Image.open(SUBJECTS["rc_car"][0]).resize(size)
    expected = transformers.BitImageProcessorPil.from_pretrained(dinov2)(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(pixels_of(image), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_an_unseen_photo_is_more_like_its_subject_than_any_other_photo_and_is_no_copy(subject, photos):
    own, others = photos[subject], torch.cat([each for name, each in photos.items() if name != subject])
    for index in range(len(own)):
        training = torch.cat([own[:index], own[index + 1 :]])
        unseen = scores_of(own[[index]], training)
        assert unseen.likeness.item() > scores_of(others, training).likeness.max().item()
        assert unseen.copying.item() < References(views(training)).close
    assert References(views(own)).likeness > scores_of(others, own).likeness.max()


def in_the_place_of(photo, other):
    """The middle of one photo, where its toy is, inside the surroundings of another."""
    mask = Image.new("L", (256, 256))
    ImageDraw.Draw(mask).ellipse((50, 55, 215, 235), fill=255)
    return Image.composite(Image.open(photo), Image.open(other), mask.filter(ImageFilter.GaussianBlur(4)))


@pytest.mark.parametrize("place", [0, 3], ids=["window", "bonnet"])
def test_likeness_is_the_subjects_also_where_all_photos_have_one_background(place, embed):
    ducks, place = SUBJECTS["duck_toy"], SUBJECTS["monster_toy"][place]
    training = embed(in_the_place_of(duck, place) for duck in ducks[:3])
    scores = scores_of(embed([Image.open(ducks[3]), in_the_place_of(SUBJECTS["rc_car"][3], place)]), training)
    duck_elsewhere, car_in_that_place = scores.likeness[0]
    assert duck_elsewhere > car_in_that_place + 0.1


@pytest.mark.parametrize("alter", ALTERED.values(), ids=ALTERED)
def test_an_altered_copy_is_traced_to_its_photo(alter, photos, embed):
    training = torch.cat(list(photos.values()))
    scores = scores_of(embed(alter(Image.open(path)) for paths in SUBJECTS.values() for path in paths), training)
    assert scores.nearest[0].tolist() == list(range(14))
    assert (scores.copying >= References(views(training)).close).all()


def at(*degrees):
    return torch.tensor([[math.cos(math.radians(d)), math.sin(math.radians(d))] for d in degrees])


def both(embeddings):
    return Embeddings(embeddings, embeddings)


@pytest.mark.quick
def test_the_scores_by_hand():
    references = References(both(at(0, 60)))
    images = both(torch.stack([at(0, 0), at(60, 120)]))
    scores = Scores.of(images, references, drift=drift(at(0, 90), at(60, 90)))
    assert (references.likeness, references.close) == pytest.approx((0.5, 0.9))
    assert scores.nearest.tolist() == [[0, 0], [1, 1]]
    assert scores.means() == pytest.approx(
        {"likeness": 2.25 / 4, "copying": 3.5 / 4, "drift": 0.25}
        | {"variety": 1 - 1.5 / 6, "variety_of_seeds": 0.25, "variety_of_prompts": 1.0},
        abs=1e-4,
    )
    assert scores.repetition.flatten().tolist() == pytest.approx([1, 1, 0.5, 0.5])
    assert scores.first(1).repetition.tolist() == [[0], [0]]
    alone = Scores.of(both(at(60)[None]), References(both(at(0))))
    assert alone.means() == {"likeness": 0.5, "copying": 0.5}


@pytest.mark.quick
def test_prompt_following_by_hand():
    fits = torch.tensor([[0.13, 0.10, 0.07, 0.02], [0.05, 0.05, 0.05, 0.05]])
    following = prompt_following(fits, untrained=torch.tensor([0.12, 0.06]), photos=torch.tensor([0.04, 0.05]))
    assert following[0].tolist() == pytest.approx([1, 1, 0.5, 0])
    assert following[1].isnan().all()  # The photos show what it asks for.


@pytest.mark.quick
@pytest.mark.parametrize(("count", "quantile"), [(4, 3.182), (8, 2.365), (31, 2.042)])
def test_a_gain_counts_from_students_quantile_on(count, quantile):
    noise = torch.arange(count) - (count - 1) / 2
    noise *= 0.03 * count**0.5 / noise.std()  # So the standard error is 0.03.
    assert [is_clear(noise + share * quantile * 0.03) for share in (0.98, 1.02)] == [False, True]


@pytest.mark.quick
def test_a_tiny_gain_never_counts_and_a_large_one_always_does():
    assert not is_clear(torch.full((8,), 0.01))
    assert is_clear(torch.tensor([0.6, 0.0, 0.0, 0.1]))


def ranking_of(*rows, count=8, runs=None):
    """Each row has a likeness, the cosines with the nearest training image and other seed, and maybe its following."""
    generator, scores = torch.Generator().manual_seed(0), {}
    for step, row in enumerate(rows):
        values = [value + 0.01 * torch.randn(1, count, generator=generator) for value in row]
        run = runs[step] if runs else None
        column = Column(label=str(step), images=(), step=step, file=f"{step}.safetensors", is_base=not step, run=run)
        scores[column] = Scores(
            likeness=values[0],
            copying=values[1],
            between_seeds=values[2][..., None].expand(1, count, count),
            following=values[3] if values[3:] else torch.ones(1, count),
            nearest=torch.zeros(1, count),
            variety={},
        )
    return Ranking(scores, References(both(at(0, 45.6))))  # A likeness of 0.7 among themselves.


def choice_among(*rows, **arguments):
    choice = choose(ranking_of(*rows, **arguments))
    return choice.column.step, choice.is_recommended


BASE, HALF, GOOD = (0.2, 0.3, 0.6), (0.5, 0.6, 0.7), (0.68, 0.78, 0.8)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([BASE, HALF, GOOD, (0.78, 0.96, 0.8)], (2, True)),  # The last copies,
        ([BASE, HALF, GOOD, (0.7, 0.8, 0.97)], (2, True)),  # ignores its seed,
        ([BASE, HALF, GOOD, (0.7, 0.8, 0.8, 0.3)], (2, True)),  # ignores its prompt,
        ([BASE, (0.55, 0.6, 0.7), (0.7, 0.8, 0.8, 0.77)], (1, True)),  # even if it has more likeness,
        ([BASE, HALF, GOOD, HALF], (2, True)),  # or has fallen apart.
        ([BASE, (*GOOD, 0.2), (*GOOD, 0.0)], (1, False)),  # If all ignore it, not the worst.
        ([BASE, (0.75, 0.8, 0.8), (0.79, 0.85, 0.8)], (2, False)),  # More alike than the photos are is no gain.
        ([BASE, HALF, GOOD], (2, True)),
        ([BASE, GOOD, (0.695, 0.78, 0.8), GOOD], (2, False)),  # Too close to be sure.
        ([BASE, BASE, (0.1, 0.2, 0.6)], (1, False)),  # Better than the last, but it has learnt nothing.
    ],
)
def test_the_choice(rows, expected):
    assert choice_among(*rows) == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    ("trained", "words"),
    [
        (BASE, "double the learning rates"),
        ((0.1, 0.2, 0.6), "score lower than the untrained ones, so halve"),
        ((0.3, 0.4, 0.6), "under halfway from the untrained 0.20 to your photos' own 0.70"),
    ],
)
def test_the_advice_follows_what_went_wrong(trained, words):
    assert words in choose(ranking_of(BASE, trained)).reason


@pytest.mark.quick
def test_three_images_recommend_nothing():
    assert choice_among(BASE, GOOD, HALF, count=3) == (2, False)


@pytest.mark.quick
def test_among_runs_the_best_must_beat_the_best_of_the_others():
    assert choice_among(BASE, GOOD, HALF, HALF, runs=[None, "a", "a", "b"]) == (1, True)
    assert choice_among(BASE, GOOD, GOOD, HALF, runs=[None, "a", "b", "c"])[1] is False


def scored_photos(dinov2):
    """Trained on two photos of a car; another toy, the car's other photos and copies stand for three snapshots."""
    Path("set").mkdir()
    car = [Image.open(path) for path in SUBJECTS["rc_car"]]
    for path in SUBJECTS["rc_car"][:2]:
        Path("set", path.name).write_bytes(path.read_bytes())
    images = {
        "base": [Image.open(path) for path in SUBJECTS["monster_toy"][:4]],
        "toy": [Image.open(path) for path in SUBJECTS["duck_toy"]],
        "subject": [*car[2:], ImageOps.mirror(car[2])],
        "copies": [car[0], car[1], ALTERED["cropped"](car[0]), ALTERED["cropped"](car[1])],
    }
    columns = []
    for step, (label, row) in enumerate(images.items()):
        paths = [Path(f"{label}-{number}.png") for number in range(4)]
        for image, path in zip(row, paths, strict=True):
            image.save(path)
        columns.append(Column(label=label, images=tuple(zip(paths)), step=step, file=label, is_base=not step))
    data = load_data(Path("set").resolve(), "--instance_prompt car --output_dir elsewhere")
    prompts = [Prompt(text="a car", size=(256, 256), seed=0, steps=1, guidance_scale=1)] * 4
    opts = TrainOptions(score_model=dinov2, score_prompt_model="none")
    scorer = Scorer(Judges(opts), opts, data.examples, prompts, data.cache)
    (page := Page(Path(), prompts, scorer)).judge(columns)
    page.choice.write(Path())
    page.write(Path(), columns)
    return page


def test_new_photos_of_the_subject_beat_another_toy_and_copies(dinov2):
    scored_photos(dinov2)
    best = json.loads(Path("best.json").read_text())
    assert (best["step"], best["file"], best["recommended"]) == (2, "subject", True)


def test_a_scored_run(data, dinov2, capsys):
    extra = "--validation_steps 2 --num_validation_images 2 --learning_rate 1e-2 --lora_dropout 0.2 --max_train_steps 4"
    scored = f"{extra} --score --score_model {dinov2} --score_prompt_model none --checkpointing_steps 2"
    plain = train("lora", data, "plain", extra, validate=True)
    out = train("lora", data, "out", f"{scored} --report_to tensorboard", validate=True)
    assert_same_bits(plain, out)
    best = json.loads((out / "best.json").read_text())
    assert (best["step"], best["file"]) == (4, "snapshots/out-000004.safetensors") and (out / best["file"]).exists()
    verdict = capsys.readouterr().out.splitlines()[-2]
    assert best["file"] in verdict and best["reason"] in verdict and verdict in (out / "report.html").read_text()
    rows = [row for row in metrics(out) if "likeness" in row]
    assert [row["step"] for row in rows] == [0, 2, 4] and rows[2]["drift"] > 0
    events = EventAccumulator(str(out / "logs" / "sdxl-training")).Reload()
    for name in ("likeness", "copying", "variety", "drift", "training_likeness"):
        assert [event.value for event in events.Scalars(name)] == pytest.approx(
            [row[name] for row in rows if name in row]
        )
    train("lora", data, "out", f"{scored} --resume_from_checkpoint checkpoint-2", validate=True)
    assert json.loads((out / "best.json").read_text()) == best
    assert [row["drift"] for row in metrics(out) if "drift" in row] == [rows[2]["drift"]]


def test_the_score_model_is_in_the_memory_plan(data, dinov2, monkeypatch):
    monkeypatch.setattr("train_utils.precision.devices.memory_in_use", lambda _: 0)
    updaters = spy_on_updater(monkeypatch, "lora")
    for out, extra in (("plain", ""), ("scored", f"--score --score_model {dinov2} --score_prompt_model none")):
        train("lora", data, out, f"--max_train_steps 1 {extra}", validate=True)
    assert updaters[1].plan.estimate - updaters[0].plan.estimate == pytest.approx(4 * 22.06e6 + 2**20 * 100, rel=0.01)


@pytest.mark.parametrize(("model", "message"), [("pocket", "is not a DINOv2"), ("a/b", "could not be downloaded")])
def test_a_wrong_score_model_stops_the_run_at_once(model, message, data, capsys):
    with pytest.raises(TrainingError, match=f"--score_model {model} .*{message}"):
        train("lora", data, "out", f"--score --score_model {model}", validate=True)
    assert "encoded" not in capsys.readouterr().out


@pytest.fixture(scope="module")
def reader(siglip):
    return PromptEmbedder(TrainOptions(score_prompt_model=siglip))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "prompt", "expected"),
    [
        ({"instance_prompt": "a photo of sks dog"}, "a sks dog on the moon", "a dog on the moon"),
        ({"trigger_word": "ohwx teapot"}, "OHWX teapot, on a tray", "teapot, on a tray"),
        ({}, "zwx dog on a windowsill", "dog on a windowsill"),
        ({"trigger_word": "Max"}, "Max, a dog, at maximum speed", "a dog, at maximum speed"),
        ({"instance_prompt": "shs corgi", "score_class_prompt": "a corgi"}, "shs corgi in snow", "corgi in snow"),
    ],
)
def test_a_prompt_is_read_without_its_trigger(given, prompt, expected, reader):
    captions = ["a zwx dog on a windowsill", "zwx dog, running"]
    assert PromptJudge(reader, TrainOptions(**given), captions, ["<new>"]).as_read(f"<new> {prompt}") == expected


@pytest.mark.slow
def test_siglip_gets_what_its_own_processor_gives(reader):
    image = Image.open(SUBJECTS["rc_car"][0]).resize((500, 333))
    inputs = transformers.SiglipImageProcessorPil.from_pretrained(reader.folder)(image, return_tensors="pt")
    tokens = reader._tokenizer(["a toy car"], padding="max_length", max_length=64, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = reader._model(input_ids=tokens, **inputs)
    torch.testing.assert_close(reader.image(image), expected.image_embeds[0], atol=1e-5, rtol=0)
    torch.testing.assert_close(reader.text("A toy car."), expected.text_embeds[0], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_prompt_following_tells_the_prompted_place_from_the_photos_own(reader):
    """A real photo of the duck by the sea stands for the untrained model's image; the others are the training set."""
    judge = PromptJudge(reader, TrainOptions(trigger_word="sks"), [], [])
    embeddings = torch.stack([reader.image(Image.open(path)) for path in SUBJECTS["duck_toy"]])
    fits = judge.fit("sks toy on a rocky beach by the sea", embeddings)
    mirrored = reader.image(ImageOps.mirror(Image.open(SUBJECTS["duck_toy"][3])))
    samples = judge.fit("sks toy on a rocky beach by the sea", torch.stack([mirrored, embeddings[2]]))
    by_the_sea, on_a_floor = prompt_following(samples[None], fits[3:], fits[:2].mean()[None])[0]
    assert by_the_sea == 1 and on_a_floor < 0.2
