import io
import json
import os
import shutil
import sys
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import der_images
import image_files
import numpy as np
import pytest
import torch
from PIL import Image
from support import are_models_equal, format_flags, read_checkpoint, read_run_metrics

import common
import der
from common import UserError

COLORS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0), "white": (200, 200, 200)}


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_images(classes=COLORS, directory="images", counts=(2, 1)):
    """Write noisy images of each class's color; a class that names no color is grey."""
    for split, count in zip(("train", "test"), counts, strict=True):
        for name in classes:
            generator = np.random.default_rng([count, *name.encode()])
            for index in range(count):
                pixels = generator.integers(50, size=(16 + index, 20, 3)) + COLORS.get(name, 150)
                save_image(f"{directory}/{split}/{name}/{index}.png", pixels.astype("u1"))
    return directory


def make_config(**changes):
    settings = dict(size=16, width=16, epochs=1, batch_size=8, replay_size=8, shift=1, out="out")
    settings |= dict(data="images", device="cpu", precision="fp32")
    return der_images.Config(**settings | changes)


def train(**changes):
    return der_images.train(make_config(**changes))


def predict(source, out="out"):
    return list(der_images.predict(der_images.Config(out=out, scores=True, device="cpu"), source))


def get_labels_and_tasks(out="out"):
    return read_checkpoint(out)["state"]["labels"], read_run_metrics(out)[0]["tasks"]


def fill_buffer(network, method, stream, augment):
    config, buffer = der.resolve_config(der.Config(method=method)), der.Reservoir(100)
    optimizer = torch.optim.SGD(network.parameters(), 0)
    der.train_on_stream(network, optimizer, buffer, stream, config, common.LossLogger(), augment)
    return buffer


# ---- The algorithm


@pytest.mark.parametrize("method", ["er", "der", "der++"])
def test_buffer_holds_plain_images_with_logits_of_augmented_ones(method):
    network, stream = torch.nn.Linear(2, 2), [(torch.rand(3, 2), torch.tensor([0, 1, 0]))] * 2
    x, _, z = fill_buffer(network, method, stream, lambda x: x + 10).sample(100)
    assert sorted(x.tolist()) == sorted(der.concatenate_batches(stream)[0].tolist())
    assert torch.allclose(z, network(x + 10), atol=1e-5)


@pytest.mark.parametrize("method, sizes", [("er", [2]), ("der", [1, 1]), ("der++", [1, 1, 1])])
def test_replay_augments_each_sample_and_keeps_the_papers_batch_norm_batches(method, sizes):
    torch.manual_seed(0)
    network, batches = der_images.ResNet18(make_config(), ["a", "b"], 2), []
    network.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    batch = torch.randint(256, (1, 3, 16, 16)).byte(), torch.tensor([0])
    fill_buffer(network, method, [batch] * 2, der_images.augment)
    assert [len(batch) for batch in batches[1:]] == sizes
    views = torch.cat(batches).flatten(1)
    assert len(views.unique(dim=0)) == len(views)


def test_augment_samples_crops_and_their_mirror_images_uniformly():
    torch.manual_seed(0)
    image = torch.randint(1, 256, (3, 4, 4)).byte()
    padded = np.pad(image.numpy(), ((0, 0), (1, 1), (1, 1)))
    crops = [padded[:, top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    for flip, expected in ((False, crops), (True, crops + [crop[..., ::-1] for crop in crops])):
        views = der_images.augment(image.expand(3600, -1, -1, -1), 1, flip)
        counts = Counter(view.tobytes() for view in views.numpy())
        assert counts.keys() == {crop.tobytes() for crop in expected}
        assert list(counts.values()) == pytest.approx([3600 / len(counts)] * len(counts), rel=0.25)


def test_network_and_defaults_match_the_paper():
    network = der_images.ResNet18(der_images.resolve_config(der_images.Config()), [], 10)
    assert sum(parameter.numel() for parameter in network.parameters()) == 11_173_962

    def get_settings(**flags):
        c = der_images.resolve_config(der_images.Config(**flags))
        return c.ways, c.epochs, c.batch_size, c.replay_size, c.lr, c.alpha, c.beta

    assert get_settings() == (2, 50, 32, 32, 0.03, 0.2, 0.5)
    assert get_settings(buffer_size=5120) == (2, 50, 32, 32, 0.03, 0.1, 1)
    assert get_settings(method="der")[4:6] == (0.03, 0.3) and get_settings(method="joint")[4] == 0.1
    assert get_settings(data="tiny-imagenet", buffer_size=200) == (20, 100, 32, 32, 0.03, 0.1, 1)
    assert get_settings(data="tiny-imagenet", method="er")[4] == 0.03


def test_flip_defaults_to_true_only_on_benchmarks():
    def get_flip(data, flip=None):
        return der_images.resolve_config(der_images.Config(data=data, flip=flip)).flip

    assert get_flip("cifar10") and get_flip("tiny-imagenet") and get_flip("arrows", flip=True)
    assert not any([get_flip("arrows"), get_flip("arrows.npz"), get_flip("cifar10", flip=False)])


# ---- Runs


def test_replay_retains_classes_that_sgd_forgets_and_predict_matches_evaluation():
    write_images(counts=(8, 4))
    sgd, er = (train(method=name, out=name, epochs=15)["mean"] for name in ("sgd", "er"))
    assert sgd["accuracy"] <= 55 and er["accuracy"] >= 85
    predictions = predict("images/test", "er")
    is_correct = [row["label"] == Path(row["file"]).parent.name for row in predictions]
    assert 100 * np.mean(is_correct) == er["accuracy"]
    assert list(predictions[0]["scores"]) == list(COLORS)


def test_joint_evaluates_every_task_on_held_out_images_with_dev():
    write_images(counts=(8, 4))
    train(method="joint", dev=True, ways=3)
    assert json.loads(Path("out/answers-0.json").read_text())["label"] == list(COLORS)


def test_npz_and_directory_give_equal_runs():
    dataset, arrays = image_files.load_dataset(write_images(), 16), {}
    for split, (x, y) in {"train": dataset.train, "test": dataset.test}.items():
        arrays |= {f"x_{split}": x.numpy() / 255, f"y_{split}": np.array(y)[:, None]}
    np.savez("images.npz", **arrays)
    train()
    train(data="images.npz", out="npz")
    assert read_run_metrics("out") == read_run_metrics("npz") and are_models_equal("out", "npz")
    assert [row["index"] for row in predict("images.npz")] == [0, 1, 2, 3]


@pytest.mark.parametrize("data", ["images", "x.npz", "cifar10", "tiny-imagenet"])
def test_der_rejects_images_and_names_this_script(data):
    write_images(["red"])
    with pytest.raises(UserError, match=f"examples/der_images.py --data {data}"):
        der.train(der.Config(data=data))


def test_main_trains_predicts_and_prints_image_counts(monkeypatch, capsys):
    flags = f"--data {write_images()} --size 16 --width 16 --epochs 1 --no-flip --method der"
    for arguments in (flags, flags + " --predict images/test/red/0.png"):
        monkeypatch.setattr(sys, "argv", ["der_images.py", *arguments.split()])
        der_images.main()
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout.splitlines()[-1])["file"] == str(Path("images/test/red/0.png"))
    assert "read 8 training and 4 test images of 4 classes" in stderr


@pytest.mark.parametrize("buffer_size", [10**13, 10**17])
def test_main_rejects_oversized_buffer_in_one_line(buffer_size, monkeypatch):
    config = make_config(data=write_images(["red", "blue"]), buffer_size=buffer_size)
    monkeypatch.setattr(sys, "argv", ["der_images.py", *format_flags(config)])
    with pytest.raises(SystemExit, match=rf"^error: .*{buffer_size}.*memory.*\Z"):
        der_images.main()
    train(buffer_size=10)  # the failed run does not block its directory


# ---- New classes


def test_classes_sort_numerically():
    expected = ["-2", "-1", "0.25", "0.5", "2", "10", "class2", "class10", "dog"]
    assert image_files.sort_classes(reversed(expected)) == expected


def test_resume_with_preallocated_head_matches_uninterrupted_run():
    write_images(["blue", "green"])
    train(classes=4)
    write_images()
    train(resume=True)
    train(classes=4, out="uninterrupted")
    assert are_models_equal("out", "uninterrupted")


def test_resume_and_after_append_new_classes_and_give_equal_models():
    write_images(["10", "9", "tench, Tinca"])
    train()
    new_classes = ["1", "20", "3"]
    train(data=write_images(new_classes, "new"), after="out", out="after")
    write_images(new_classes)
    train(resume=True)
    labels, tasks = get_labels_and_tasks()
    assert labels == ["9", "10", "tench, Tinca", "1", "3", "20"]
    assert tasks == ["9, 10", "tench, Tinca", "1, 3", "20"]
    assert get_labels_and_tasks("after") == (labels, tasks) and are_models_equal("out", "after")
    assert list(predict("new/test", "after")[0]["scores"]) == labels


def test_after_evaluates_old_classes_that_have_test_images():
    write_images(["blue", "green"])
    train()
    shutil.copytree("images/test", Path(write_images(["red"], "new"), "test"), dirs_exist_ok=True)
    train(data="new", after="out", out="after")
    labels = json.loads(Path("after/answers-0.json").read_text())["label"]
    assert labels == ["blue", "green", "red"]


def test_resume_distinguishes_classes_that_differ_in_case():
    def write_npz(labels):
        x, y = np.full((len(labels), 8, 8), 200, "u1"), np.array(labels)
        np.savez("x.npz", x_train=x, y_train=y, x_test=x, y_test=y)

    write_npz(list("ABab"))
    train(data="x.npz")
    write_npz(list("ABabcd"))
    train(data="x.npz", resume=True)
    assert get_labels_and_tasks() == (list("ABabcd"), ["A, B", "a, b (task 2)", "c, d"])


def test_resume_keeps_the_order_of_a_run_that_sorted_classes_as_strings(monkeypatch):
    write_images(["1", "10", "2"])
    with monkeypatch.context() as patch:
        patch.setattr(image_files, "sort_classes", sorted)
        train()
    write_images(["11", "3"])
    train(resume=True)
    assert get_labels_and_tasks() == (["1", "10", "2", "3", "11"], ["1, 10", "2", "3, 11"])


def test_resume_rejects_changed_images_and_both_suggested_steps_work():
    write_images(["blue", "green"])
    train()
    write_images()
    shutil.copy("images/train/red/0.png", "images/train/blue/extra.png")
    with pytest.raises(UserError, match="'blue, green' was completed with other images; restore"):
        train(resume=True)
    shutil.copytree("images", "new", ignore=shutil.ignore_patterns("blue", "green"))
    with pytest.raises(UserError, match="give --after out, and a new --out"):
        train(data="new", resume=True)
    train(data="new", after="out", out="after")
    os.remove("images/train/blue/extra.png")
    train(resume=True)
    assert get_labels_and_tasks()[0] == get_labels_and_tasks("after")[0] == list(COLORS)


@pytest.mark.parametrize("name, value", [("size", 32), ("dev", True), ("width", 32)])
def test_after_rejects_a_changed_fixed_setting_by_name(name, value):
    train(data=write_images(["blue", "green"]))
    write_images()
    with pytest.raises(UserError, match=f"has --{name} "):
        train(after="out", out="after", **{name: value})
    train(after="out", out="after", **{name: None})


# ---- Pixel ranges


def write_grey_images(dtype, suffix, white_level):
    """Write a white class, and a dark class at a fifth of the white level."""
    for split in ("train", "test"):
        for name, value in {"dark": white_level // 5, "white": white_level}.items():
            save_image(f"images/{split}/{name}/0.{suffix}", np.full((16, 16), value, dtype))


@pytest.mark.parametrize(
    "dtype, suffix, white_level",
    [
        ("u1", "png", 255),
        ("u1", "png", 15),
        ("u2", "png", 4095),
        ("u2", "png", 65535),
        ("i4", "tif", 255),
        ("i4", "tif", 2**20 - 1),
    ],
)
def test_files_are_scaled_by_the_datasets_range_in_training_and_prediction(
    dtype, suffix, white_level
):
    write_grey_images(dtype, suffix, white_level)
    train()
    buffer_images = read_checkpoint("out")["state"]["buffer"]["columns"]["x"]
    assert buffer_images.unique().tolist() == [51, 255]
    expected_logits = der_images.load(make_config())(torch.full((1, 3, 16, 16), 51))
    [prediction] = predict(f"images/test/dark/0.{suffix}")
    expected = pytest.approx(expected_logits.softmax(1)[0].tolist(), abs=1e-4)
    assert list(prediction["scores"].values()) == expected


@pytest.mark.parametrize(
    "dtype, white_level", [("u1", 1), ("?", 1), ("f4", 1), ("f4", 255), ("i8", 255), ("u2", 4095)]
)
def test_arrays_are_scaled_by_the_datasets_range(dtype, white_level):
    x, y = np.full((1, 8, 8), white_level, dtype), np.zeros(1)
    np.savez("x.npz", x_train=x, y_train=y, x_test=np.zeros_like(x), y_test=y)
    dataset = image_files.load_dataset("x.npz", 16)
    assert dataset.train[0].unique() == 255 and dataset.test[0].unique() == 0


def test_unit_range_floats_are_read_beside_floats_up_to_255():
    x, y = np.ones((1, 8, 8)), np.zeros(1)
    np.savez("x.npz", x_train=0.6 * x, y_train=y, x_test=200 * x, y_test=y)
    dataset = image_files.load_dataset("x.npz", 16)
    assert dataset.train[0].unique() == 153 and dataset.test[0].unique() == 200


def test_later_dark_classes_are_not_brightened():
    write_grey_images("u2", "png", 4095)
    train()
    for split in ("train", "test"):
        save_image(f"new/{split}/darker/0.png", np.full((16, 16), 273, "u2"))
        save_image(f"new/{split}/darkest/0.png", np.full((16, 16), 5, "u1"))
    train(data="new", after="out", out="after")
    images = read_checkpoint("after")["state"]["buffer"]["columns"]["x"]
    assert images.unique().tolist() == [5, 17, 51, 255]


def test_pixels_above_the_runs_white_level_are_clipped_with_a_warning(capsys):
    save_image("bright.png", np.full((16, 16), 5000, "u2"))
    images, _ = image_files.read_image_files([Path("bright.png")], 16, {"wide": 4095})
    assert images.unique() == 255 and "reach 5000" in capsys.readouterr().err
    images, _ = image_files.read_image_files([Path("bright.png")], 16, {})  # from scratch
    assert images.unique() == round(255 * 5000 / 8191)


# ---- Files and directories


def test_every_image_mode_is_read_as_a_viewer_shows_it():
    grey = np.arange(256, dtype="u1").reshape(16, 16)
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # rotate clockwise to view
    for name in ("grey.png", "grey.pgm"):
        image.save(name)
    for name in ("rotated.png", "rotated.tif"):
        image.rotate(90).save(name, exif=exif)
    image.convert("P").save("palette.gif")
    image.convert("CMYK").save("cmyk.tiff")
    save_image("transparent.png", np.dstack([np.zeros((16, 16, 3), "u1"), 255 - grey]))
    save_image("16-bit.png", grey.astype("u2") * 257)
    save_image("big-endian.tif", (grey.astype("u2") * 257).astype(">u2"))
    images, _ = image_files.read_image_files(list(Path().iterdir()), 16, {})
    assert torch.equal(images, torch.tensor(grey).expand(9, 3, 16, 16))


def test_hidden_and_non_image_files_are_skipped(capsys):
    expected = image_files.load_dataset(write_images(), 16).train
    Path("images/train/.ipynb_checkpoints").mkdir()
    for name in (".DS_Store", "red/._0.png", "red/Thumbs.db", ".ipynb_checkpoints/0.png"):
        Path("images/train", name).write_text("not an image")
    os.rename("images/train/red/1.png", "images/train/red/1.PNG")
    images, labels = image_files.load_dataset("images", 16).train
    assert torch.equal(images, expected[0]) and labels == expected[1]
    assert "skipped 1 non-image files" in capsys.readouterr().err


def test_symlinked_directories_are_followed_except_loops():
    write_images(["red"])
    store = Path(write_images(["blue"], "store"), "train/blue").resolve()
    Path("images/train/blue").symlink_to(store)
    Path("images/train/red/more").symlink_to(store)
    Path("images/train/red/dataset").symlink_to(Path("images").resolve())
    (store / "cycle").symlink_to(store)
    _, labels = image_files.load_dataset("images", 16).train
    assert Counter(labels) == {"blue": 2, "red": 4}


def test_val_is_the_test_set_only_without_test():
    write_images(["red"], counts=(2, 3))
    shutil.copytree("images/train", "images/val")
    assert len(image_files.load_dataset("images", 16).test[0]) == 3
    shutil.rmtree("images/test")
    assert len(image_files.load_dataset("images", 16).test[0]) == 2


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("train/red/cut.png", None, "cut.png: cannot be read as an image .* remove it"),
        ("train/red/empty.jpg", b"", "empty.jpg: cannot be read as an image"),
        ("train/red/huge.pgm", b"P5 10000 10000 255 ", "huge.pgm: .* exceeds limit"),
        ("train/0.pgm", b"P2 1 1 255 0", "0.pgm has no class; move it"),
        ("test/rde/0.pgm", b"P2 1 1 255 0", "test class 'rde' has no training image"),
        ("train/pink/0.heic", b"", "pink has no image; remove it"),
        ("train/zinc/0.pgm", b"P2 1 1 255 0", "task 'zinc' has no test image"),
    ],
)
def test_invalid_file_is_rejected_by_name_before_training(name, content, message):
    path = Path(write_images(), name)
    path.parent.mkdir(exist_ok=True)
    truncated = Path("images/train/red/0.png").read_bytes()[:200]
    path.write_bytes(truncated if content is None else content)
    with pytest.raises(UserError, match=message):
        train()
    assert not common.find_checkpoints("out")


def test_task_errors_name_steps_that_work():
    write_images(["red"], counts=(1, 1))
    with pytest.raises(UserError, match="one training image, which --dev holds out; add more"):
        train(dev=True)
    shutil.copy("images/train/red/0.png", "images/train/red/1.png")
    train(dev=True, out="dev")
    shutil.copytree("images/train/red", "images/train/rose")
    with pytest.raises(UserError, match="'rose' has no test image; add one"):
        train(ways=1)
    shutil.copytree("images/test/red", "images/test/rse")
    with pytest.raises(UserError, match="'rse' has no training image; .* rename"):
        train(ways=1)
    os.rename("images/test/rse", "images/test/rose")
    train(ways=1)
    assert get_labels_and_tasks()[1] == ["red", "rose"]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"y_test": np.array([{}, {}])}, "allow_pickle=False"),
        ({"y_train": np.eye(2)}, "one label for each of 2"),
        ({"x_train": np.zeros((2, 64))}, "expected shape"),
        ({"x_train": np.full((2, 8, 8), -1.0)}, "finite pixel values of 0 or more"),
        ({"x_test": np.full((2, 8, 8), np.nan)}, "finite pixel values of 0 or more"),
        ({"x_test": np.full((2, 8, 8), "a")}, "finite pixel values of 0 or more"),
    ],
)
def test_invalid_npz_is_rejected(changes, message):
    x, y = np.zeros((2, 8, 8), "u1"), np.arange(2)
    np.savez("x.npz", **dict(x_train=x, y_train=y, x_test=x, y_test=y) | changes)
    with pytest.raises(UserError, match=message):
        image_files.load_dataset("x.npz", 16)


# ---- The benchmarks' archives


def test_cifar_record_is_a_label_and_three_planes_and_nothing_is_extracted(monkeypatch):
    monkeypatch.setenv("PLAINCL_DATA", "cache")
    Path("cache/cifar10").mkdir(parents=True)
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "../../stray"]
    with tarfile.open("cache/cifar10/cifar-10-binary.tar.gz", "w:gz") as archive:
        for label, name in enumerate(names):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size, red = 3073, [*range(32)] * 32
            archive.addfile(member, io.BytesIO(bytes([label, *red, *[7] * 1024, *[9] * 1024])))
    dataset = image_files.load_dataset("cifar10", 32)
    images, labels = dataset.train
    assert labels == ["airplane", "automobile", "bird", "cat", "deer"]
    assert dataset.test[1] == ["dog"]
    assert images[0, :, 2, 5].tolist() == [5, 7, 9] and not list(Path().rglob("*.bin"))


def test_tiny_imagenet_validation_set_is_labelled_by_its_annotations():
    def encode_jpeg(level):
        Image.new("L", (64, 64), level).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    files = {
        "train/n2/images/n2_0.JPEG": encode_jpeg(20),
        "train/n1/images/n1_0.JPEG": encode_jpeg(10),
        "train/n1/n1_boxes.txt": "",
        "test/images/test_0.JPEG": encode_jpeg(0),
        "val/images/val_0.JPEG": encode_jpeg(30),
        "val/val_annotations.txt": "val_0.JPEG\tn2\t0\t0\n",
    }
    with zipfile.ZipFile("tiny.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(f"tiny-imagenet-200/{name}", content)
    dataset = image_files.read_tiny_imagenet(Path("tiny.zip"), 64)
    splits = [(x[:, 2, 0, 0].tolist(), y) for x, y in (dataset.train, dataset.test)]
    assert splits == [([10, 20], ["n1", "n2"]), ([30], ["n2"])]
