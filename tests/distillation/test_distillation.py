"""Knowledge distillation into a small student."""

import json
import math
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import afa_d2
from afa_d2 import UserError
from afa_d2.data import get_label_space, read_image, read_record_image
from afa_d2.data.build import TrainLoader
from afa_d2.data.dataset_mapper import TrainMapper
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.data.label_space import build_unnamed_label_space
from afa_d2.data.sampling import ClassUniformSampler, InterleavedSampler
from afa_d2.distillation import loader as loader_module
from afa_d2.distillation import unlabeled as unlabelled_module
from afa_d2.distillation.loader import DistillationLoader
from afa_d2.distillation.teacher import TeacherOutput
from afa_d2.distillation.unlabeled import load_unlabeled_records
from afa_d2.engine.plan import make_plan
from afa_d2.inference.export.graph import ExportGraph, ExportOptions
from afa_d2.inference.export.verification import check_graph
from afa_d2.layers import resize
from afa_d2.losses.distillation import compute_distillation_loss, compute_feature_loss
from afa_d2.modeling.criterion import Criterion

from ..helpers import (
    TINY,
    build_tiny_config,
    build_tiny_model,
    make_random_image,
    run_cli,
    save_image,
    save_model,
    write_geotiff,
    write_video,
)

STUDENT_OPTS = [*TINY, "MODEL.SEM_SEG_HEAD.CONVS_DIM", 0, "MODEL.SEM_SEG_HEAD.COMMON_STRIDE", 4]


@pytest.fixture(scope="module")
def teacher(converged_run_directory):
    return converged_run_directory / "model_final.pth"


@pytest.fixture(scope="module")
def unlabelled_directory(shapes_dataset, tmp_path_factory):
    """Three images, and a video from which three frames are sampled."""
    directory = tmp_path_factory.mktemp("unlabelled")
    images = [read_image(shapes_dataset / f"train/images/00{i}.png")[::-1] for i in range(3)]
    for index, image in enumerate(images):
        save_image(directory / f"deep/{index}.JPG", image)
    write_video(directory / "clip.mp4", [image for image in images for _ in range(5)], rate=10)
    return directory


def build_student(*opts):
    head = ["MODEL.SEM_SEG_HEAD.NUM_CLASSES", 5, "MODEL.SEM_SEG_HEAD.COMMON_STRIDE", 4]
    return build_tiny_model(*head, *opts, name="folder/student_small.yaml")


def predict_labels(weights, images):
    return np.stack([result.labels for result in afa_d2.load(weights)(images)])


def build_student_config(teacher, shapes, *opts, size="small"):
    opts = ["DATASETS.FOLDER", shapes, "DISTILL.TEACHER", teacher, *opts]
    return make_plan(None, opts, student_size=size).cfg


@pytest.mark.slow
@pytest.mark.parametrize("megapixels", [0, 1])
def test_student_learns_from_distillation_losses_alone(
    teacher, shapes_dataset, unlabelled_directory, tmp_path, megapixels
):
    """The supervised losses have negligible weights."""
    opts = ["MODEL.LOSS.CE", 1e-9, "MODEL.LOSS.RMI", 0, "SOLVER.MAX_ITER", 40]
    arguments = [
        "--weights",
        teacher,
        shapes_dataset,
        "--output",
        tmp_path,
        "--unlabelled",
        unlabelled_directory,
    ]
    run_cli("distill", *arguments, *STUDENT_OPTS, *opts, "DISTILL.MEGAPIXELS", megapixels)
    assert "small student" in (tmp_path / "plan.txt").read_text()
    assert "labels 6 more" in (tmp_path / "log.txt").read_text()
    assert ("12 images once" in (tmp_path / "log.txt").read_text()) == bool(megapixels)
    first, second, *_ = map(json.loads, (tmp_path / "metrics.json").read_text().splitlines())
    assert all(second[term] < first[term] for term in ("loss_teacher", "loss_features"))
    images = sorted((shapes_dataset / "val/images").iterdir())
    teacher_labels = predict_labels(teacher, images)
    student_labels = predict_labels(tmp_path / "model_best.pth", images)
    assert np.mean(student_labels[teacher_labels > 0] > 0) > 0.5
    assert np.mean(teacher_labels == student_labels) > np.mean(teacher_labels == 0) + 0.05


@pytest.mark.slow
@pytest.mark.parametrize("megapixels", [0, 1])
def test_resumed_run_matches_uninterrupted_run(
    teacher, shapes_dataset, unlabelled_directory, tmp_path, megapixels
):
    opts = [*STUDENT_OPTS, "SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2]
    opts += ["DISTILL.MEGAPIXELS", megapixels, "TEST.PRECISE_BN.NUM_ITER", 2]
    uninterrupted = afa_d2.distill(
        teacher, shapes_dataset, tmp_path / "a", unlabelled=unlabelled_directory, opts=opts
    )
    (tmp_path / "b").mkdir()
    shutil.copy(next(tmp_path.glob("a/model_0*.pth")), tmp_path / "b")
    resumed = afa_d2.distill(teacher, shapes_dataset, tmp_path / "b", resume=True)
    assert "after 2 iterations" in (tmp_path / "b/log.txt").read_text()
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict())


def test_unlabelled_crops_get_teacher_output(teacher, shapes_dataset, unlabelled_directory):
    opts = [
        "DISTILL.UNLABELLED",
        unlabelled_directory,
        "SOLVER.IMS_PER_BATCH",
        4,
        "DISTILL.MEGAPIXELS",
        0.01,
    ]
    batch = next(
        iter(
            DistillationLoader(build_student_config(teacher, shapes_dataset, *STUDENT_OPTS, *opts))
        )
    )
    is_unlabelled = [bool((crop["sem_seg"] == 255).all()) for crop in batch]
    assert ["teacher_output" in crop for crop in batch] == is_unlabelled
    assert sum("teacher_output" in crop for crop in batch) == 2
    network = afa_d2.load(teacher).network
    image = batch[1]["image"][None]
    with torch.no_grad():
        logits = resize(network.predict_logits(image, 1), (16, 16))[0]
        deepest = [*network.backbone(network.normalise(image)).values()][-1]
    torch.testing.assert_close(
        batch[1]["teacher_output"].logits, logits.half(), atol=1e-3, rtol=1e-3
    )
    # The features are rotated, so only the angles between them can be compared.
    expected = resize(F.normalize(deepest), (4, 4))[0].flatten(1)
    actual = batch[1]["teacher_output"].features.float().flatten(1)
    torch.testing.assert_close(expected.T @ expected, actual.T @ actual, atol=2e-3, rtol=0)


@given(st.integers(0, 1000), st.sampled_from([(64, 64), (48, 96)]))
def test_teacher_output_is_warped_like_its_crop(seed, size):
    """The image's channels encode its pixel coordinates."""
    coordinates = np.dstack([*np.mgrid[:60, :100] * 2, np.full((60, 100), 255)]).astype(np.uint8)
    record = {
        "file_name": "",
        "read_image": lambda _: coordinates,
        "label_space": build_unnamed_label_space(2),
    }
    opts = ["INPUT.CROP.SIZE", list(size), "INPUT.ROTATION", 180, "INPUT.FORMAT", "RGB"]
    mapper = TrainMapper(build_tiny_config(*opts, "INPUT.COLOR_JITTER", 0, "INPUT.HUE_JITTER", 0))
    crop = mapper(record, np.random.default_rng(seed))
    maps = torch.tensor(coordinates).permute(2, 0, 1).half()
    actual = TeacherOutput(maps, maps).warp_to_crop(crop["to_image"], size).logits.float()
    expected = F.avg_pool2d(crop["image"].float(), 4)
    assert (actual - expected)[:, expected[2] == 255].abs().max() < 0.8  # 0.4 pixels
    assert not actual[:, expected[2] == 0].any()


def test_images_over_cache_limits_are_predicted_per_crop(teacher, shapes_dataset, monkeypatch):
    cfg = build_student_config(
        teacher, shapes_dataset, *STUDENT_OPTS, "DISTILL.MEGAPIXELS", 1, "SOLVER.IMS_PER_BATCH", 12
    )
    assert all("teacher_output" in crop for crop in next(iter(DistillationLoader(cfg))))
    monkeypatch.setattr(loader_module, "_MAX_CACHE_BYTES", 1)
    loader = DistillationLoader(cfg)
    batch = next(iter(loader))
    uncached = [crop for crop in batch if crop["file_name"] not in loader.cached_outputs]
    assert len(loader.cached_outputs) == 1
    assert sum("teacher_output" in crop for crop in uncached) == math.ceil(len(uncached) / 2)
    monkeypatch.setattr(loader_module, "_MAX_IMAGE_PIXELS", 1000)
    assert not DistillationLoader(cfg).cached_outputs


def test_self_distillation_loss_is_zero_on_padded_crops():
    model = build_student("DISTILL.TEACHER", "teacher.pth")
    image = torch.tensor(make_random_image(np.random.default_rng(0), (40, 72)))
    labels = torch.zeros(40, 72)
    crop = {"image": image.permute(2, 0, 1), "sem_seg": labels}
    network = model.network
    with torch.no_grad():
        logits = network.predict_logits(crop["image"][None], 1)[0, :, :10, :18]
        maps = network.backbone(network.preprocess_images(crop["image"][None], [1]))
        output = logits, network.feature_head(maps)[0, :, :3, :5]
        model.training = network.training = True  # the norm layers stay in eval mode
        flipped_output = [tensor.flip(2) for tensor in output]
        matching_losses = model([crop | {"teacher_output": output}])
        flipped_losses = model([crop | {"teacher_output": flipped_output}])
    for term in ("loss_teacher", "loss_features"):
        assert matching_losses[term] < 1e-5 < 1e-3 < flipped_losses[term]


def test_weights_load_with_or_without_a_teacher():
    with_teacher = build_student("DISTILL.TEACHER", "teacher.pth")
    without_teacher = build_student()
    assert with_teacher.network.feature_head and not without_teacher.network.feature_head
    for source, model in ((with_teacher, without_teacher), (without_teacher, with_teacher)):
        source.sem_seg_head.classifier.bias.data += 1
        model.load_state_dict(source.state_dict())
        assert model.sem_seg_head.classifier.bias.equal(source.sem_seg_head.classifier.bias)


def test_all_zero_teacher_pixels_are_masked_out():
    student_logits, teacher_logits = torch.randn(2, 1, 5, 3, 4)
    teacher_logits[..., 2:] = 0
    for loss in (compute_distillation_loss, compute_feature_loss):
        expected = loss(student_logits[..., :2], teacher_logits[..., :2]) / 2
        torch.testing.assert_close(loss(student_logits, teacher_logits), expected)


def test_label_subsampling_is_spatially_uniform():
    torch.manual_seed(0)
    labels = torch.arange(16).view(1, 4, 4)
    counts = sum(
        Criterion(stride=2).subsample_labels(labels).flatten().bincount(None, 16)
        for _ in range(400)
    )
    assert counts.sum() == 1600 and counts.min() > 75


@pytest.mark.slow
def test_precise_bn_statistics_match_final_weights(build_train_arguments, tmp_path):
    opts = ["TEST.PRECISE_BN.ENABLED", True, "TEST.PRECISE_BN.NUM_ITER", 3]
    run_cli(
        "train", *build_train_arguments(tmp_path, *opts, "MODEL.SCALE_FUSION.TRAIN_SCALES", [1.0])
    )
    trained = afa_d2.load(tmp_path / "model_final.pth")
    norm = next(x for x in trained.model.modules() if isinstance(x, torch.nn.BatchNorm2d))
    saved = norm.running_mean.clone()
    means = []
    norm.register_forward_pre_hook(lambda _, x: means.append(x[0].mean((0, 2, 3))))
    for batch in islice(TrainLoader(trained.cfg).iterate_from(2), 3):
        trained.model.train()(batch)
    torch.testing.assert_close(saved, torch.stack(means).mean(0))


def test_distillation_loss_matches_hinton_formula():
    logits, teacher_logits = torch.randn(2, 2, 5, 3, 4)
    targets = (teacher_logits / 2).softmax(1)
    expected = 4 * (targets * (targets / (logits / 2).softmax(1)).log()).sum(1).mean()
    torch.testing.assert_close(compute_distillation_loss(logits, teacher_logits), expected)


def test_student_input_size_follows_teacher_resolution(teacher, shapes_dataset, tmp_path):
    model = afa_d2.load(teacher, ["INPUT.MIN_SIZE_TEST", 450, "INPUT.MAX_SIZE_TEST", 1200])
    resized_teacher = save_model(
        tmp_path / "resized.pth", model.model, model.cfg, model.label_space
    )
    small, large = (
        build_student_config(resized_teacher, shapes_dataset, size=size)
        for size in ("small", "large")
    )
    assert (small.INPUT.MIN_SIZE_TEST, small.INPUT.MIN_SIZE_TRAIN) == (384, (384,))
    assert (large.INPUT.MIN_SIZE_TEST, large.MODEL.NECK.WIDTHS[0]) == (544, 48)
    assert (
        not small.TEST.FLIP
        and not build_student_config(teacher, shapes_dataset).INPUT.MIN_SIZE_TEST
    )


def test_dataset_files_are_excluded_from_unlabelled_records(shapes_dataset, tmp_path):
    shutil.copytree(shapes_dataset, tmp_path / "data")
    name = resolve_dataset_name(tmp_path / "data", "train")
    with pytest.raises(UserError, match="no images or videos outside the dataset"):
        load_unlabeled_records(tmp_path, get_label_space(name), [name])
    other = shutil.copy(shapes_dataset / "train/images/000.png", tmp_path)
    (record,) = load_unlabeled_records(tmp_path, get_label_space(name), [name])
    assert record["file_name"] == other


def test_long_video_is_sampled_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(unlabelled_module, "_MAX_FRAME_COUNT", 6)
    frames = [np.full((32, 32, 3), (6 * i, 0, 250 - 6 * i), np.uint8) for i in range(40)]
    records = load_unlabeled_records(write_video(tmp_path / "a.mp4", frames, rate=2), None, [])
    red_means = [read_record_image(record)[..., 0].mean() for record in records]
    np.testing.assert_allclose(red_means, [0, 48, 96, 144, 192], atol=5)


@given(st.integers(1, 30), st.integers(1, 60))
def test_unlabelled_fraction_is_proportional_and_at_most_half(labelled_count, unlabelled_count):
    sampler = InterleavedSampler(
        ClassUniformSampler(labelled_count, 0), labelled_count, unlabelled_count
    )
    total = unlabelled_count + max(labelled_count, unlabelled_count)
    records = [sampler[position].record_index for position in range(total)]
    assert sorted(x for x in records if x >= labelled_count) == list(
        range(labelled_count, labelled_count + unlabelled_count)
    )
    assert set(records) >= set(range(labelled_count))


def test_invalid_distillation_arguments_raise(teacher, shapes_dataset, tmp_path):
    data = shutil.copytree(shapes_dataset, tmp_path / "data")
    (data / "classes.txt").write_text(
        (shapes_dataset / "classes.txt").read_text().replace("disc", "coin")
    )
    for weights, directory, options, message in (
        (teacher, data, {}, "does not fit the data"),
        ("model.onnx", shapes_dataset, {}, "Give the checkpoint"),
        (teacher, shapes_dataset, {"size": "huge"}, "small or large"),
        (teacher, shapes_dataset, {"unlabelled": tmp_path / "none"}, "does not exist"),
    ):
        with pytest.raises(UserError, match=message):
            afa_d2.distill(weights, directory, tmp_path / "run", opts=STUDENT_OPTS, **options)
    assert not list(tmp_path.glob("run/*.pth"))


def test_multiband_teacher_outputs_are_precomputed(tmp_path):
    rng = np.random.default_rng(0)
    for split, index in [("train", 0), ("train", 1), ("val", 0)]:
        bands = rng.integers(4000, size=(70, 90, 5), dtype=np.uint16)
        write_geotiff(tmp_path / f"data/{split}/images/{split}{index}.tif", bands)
        save_image(
            tmp_path / f"data/{split}/masks/{split}{index}.png", np.uint8(bands[..., 4] > 2000)
        )
    (tmp_path / "data/classes.txt").write_text("land\nwater")
    afa_d2.train(tmp_path / "data", tmp_path / "teacher", opts=STUDENT_OPTS)
    weights = tmp_path / "teacher/model_final.pth"
    loader = DistillationLoader(
        build_student_config(weights, tmp_path / "data", *STUDENT_OPTS, "DISTILL.MEGAPIXELS", 1)
    )
    assert len(loader.cached_outputs) == 2
    assert all(crop["teacher_output"].logits.any() for crop in next(iter(loader)))


@pytest.mark.slow
def test_briefly_trained_student_exports_and_incorrect_graph_fails_verification(
    teacher, shapes_dataset, tmp_path
):
    opts = ["MODEL.WEIGHTS", "", "MODEL.PRECISION", "float32", "SOLVER.MAX_ITER", 3, "SEED", 0]
    opts += ["SOLVER.IMS_PER_BATCH", 2, "TEST.PRECISE_BN.NUM_ITER", 2, "INPUT.MIN_SIZE_TEST", 96]
    student = afa_d2.distill(teacher, shapes_dataset, tmp_path, opts=opts)
    graph = ExportGraph(student, ExportOptions())

    def run_graph(image):
        return graph(torch.from_numpy(image)).numpy()

    image = graph.generate_example_images((150, 205), 1)
    expected = graph.predictor.predict_upsampled_logits(image)[0].numpy()
    assert np.linalg.norm(run_graph(image[0]) - expected) > 3e-2 * np.linalg.norm(expected)
    assert afa_d2.export(student, tmp_path / "model.onnx").exists()
    with pytest.raises(UserError, match="differs from PyTorch"):
        check_graph(graph, lambda image: 1.01 * run_graph(image), "the file")
    graph.prepare.register_forward_hook(lambda *call: call[2].roll(1, 3))
    with pytest.raises(UserError, match="The graph resizes"):
        check_graph(graph, run_graph, "the file")
