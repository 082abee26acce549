"""What release 0.2 stored opens whole, and goes on as it did there."""

import copy
import lzma
import pickle
from dataclasses import replace

import pytest
import torch

import uniform_prior as up
from stored import make_release_0_1 as first
from stored import make_release_0_1_tasks as first_tasks
from stored import uses_of_release_0_2 as uses
from support import ROOT, assert_identical
from uniform_prior import tasks
from uniform_prior.evaluation import mean_interval

STORED = pickle.loads(lzma.decompress((ROOT / "tests" / "stored" / "release_0_2.xz").read_bytes()))


def assert_close(found, expected):
    """Another machine rounds otherwise."""
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def whole(entry):
    return pickle.loads(entry["whole"])


@pytest.mark.parametrize("name", STORED["regularizers"])
def test_a_regularizer_goes_on_from_its_pickle_and_from_its_state(name):
    entry = STORED["regularizers"][name]
    rebuilt = uses.regularized(**uses.REGULARIZERS[name.partition(",")[0]])
    rebuilt.load_state_dict(entry["state"])
    from_pickle = uses.train(whole(entry))
    assert_close(from_pickle, entry["expected"])
    assert_identical(uses.train(rebuilt), from_pickle)


def test_a_run_of_the_first_default_keeps_its_recommended_weight_and_resumes_again():
    model, again = (uses.regularized(weight="recommended") for _ in range(2))
    model.load_state_dict(STORED["regularizers"]["default, mid-run"]["state"])
    again.load_state_dict(model.state_dict())
    assert again.reg.weight == 0.005
    assert_identical(uses.train(again), uses.train(model))


def test_an_average_that_was_copied_before_the_first_defaults_state_was_loaded_still_pairs_up():
    model = uses.regularized()
    average = copy.deepcopy(model)
    model.load_state_dict(STORED["regularizers"]["default, mid-run"]["state"])
    ours, theirs = ([(key, value.shape) for key, value in each.state_dict().items()] for each in (model, average))
    assert ours == theirs


def test_weights_without_the_regularizers_keys_go_on_with_todays_default():
    model, stored = uses.regularized(), STORED["regularizers"]["default, mid-run"]["state"]
    model.load_state_dict({key: value for key, value in stored.items() if not key.startswith("reg.")})
    uses.train(model)
    assert "entropy" in model.reg.stats()


def test_a_loader_that_leaves_out_the_first_defaults_discriminator_is_noticed():
    model, stored = uses.regularized(), STORED["regularizers"]["default, mid-run"]["state"]
    with pytest.raises(RuntimeError, match=r"Missing key.*reg\.discriminator"):
        model.load_state_dict({key: stored[key] for key in model.state_dict()})


@pytest.mark.parametrize("name", STORED["adapters"])
def test_an_attached_regularizer_goes_on_and_comes_off(name):
    layers, reg = pair = whole(STORED["adapters"][name])
    assert_close(uses.terms(pair), STORED["adapters"][name]["expected"])
    reg.remove()
    assert not any(part._forward_hooks or part._forward_pre_hooks for layer in layers for part in layer.modules())


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("metric loss", uses.metric_loss),
        ("adda", first.adda_losses),
        ("request", uses.proposal),
        ("augmentation", uses.views),
        ("encoder", uses.encoded),
        ("reptile", lambda reptile: first_tasks.two_steps(reptile, uses.pixels(48, 3).double())),
    ],
)
def test_a_pickled_object_gives_what_it_gave(name, use):
    assert_close(use(whole(STORED[name])), STORED[name]["expected"])


def test_a_pickled_loss_of_sentence_transformers_gives_what_it_gave():
    pytest.importorskip("sentence_transformers.base", reason="the host's own loss was pickled by a later release")
    assert_close(uses.sentence_loss(whole(STORED["sentence loss"])), STORED["sentence loss"]["expected"])


def test_small_objects_open():
    task, rejection = pickle.loads(STORED["outcomes"])
    assert (task.labels.tolist(), task.value, rejection) == ([0, 1], 0.5, tasks.Rejection("why", "How."))
    assert type(pickle.loads(STORED["monitor"])).__name__ == "UniformityMonitor"


def test_adda_reptile_and_the_encoder_go_on_from_their_states():
    adda, reptile, encoder = first.new_adda(), first_tasks.new_reptile(seed=0), tasks.ConvEncoder().eval()
    adda.load_state_dict(STORED["adda"]["state"])
    assert_close(first.adda_losses(adda), STORED["adda"]["expected"])
    for part, state in zip((reptile, reptile.model), STORED["reptile"]["state"], strict=True):
        part.load_state_dict(state)
    assert_close(first_tasks.two_steps(reptile, uses.pixels(48, 3).double()), STORED["reptile"]["expected"])
    encoder.load_state_dict(STORED["encoder"]["state"])
    assert_close(uses.encoded(encoder), STORED["encoder"]["expected"])


@pytest.mark.parametrize("name", STORED["fitted"])
def test_a_fitted_module_gives_what_it_gave(name):
    entry = STORED["fitted"][name]
    rebuilt, resaved = type(whole(entry))(), type(whole(entry))()
    rebuilt.load_state_dict(entry["state"])
    resaved.load_state_dict(whole(entry).state_dict())
    for module in (whole(entry), rebuilt, resaved):
        torch.testing.assert_close(uses.outputs(module), entry["expected"], rtol=1e-4, atol=1e-4)
        if isinstance(module, up.AdaptedHead):
            assert module.report.action == name.partition(", ")[2]
            with pytest.raises(RuntimeError, match="size mismatch for weight"):
                torch.nn.Linear(6, 3).load_state_dict(module.state_dict(), strict=False)


@pytest.mark.parametrize("name", STORED["samplers"])
def test_a_sampler_finishes_its_epoch(name, monkeypatch):
    # A state holds no options, so the program names that release's search, as the changelog says. A pickle holds them.
    search = replace(first_tasks.STRATEGIES["search"], anchors=False, views=1)
    monkeypatch.setitem(first_tasks.STRATEGIES, "search", search)
    entry = STORED["samplers"][name]
    rebuilt = first_tasks.new_sampler(name, uses.pixels(48, 3).double(), STORED["model"], seed=0)
    rebuilt.load_state_dict(entry["state"])
    rebuilt.load_state_dict(rebuilt.state_dict())
    for sampler in (pickle.loads(pickle.dumps(whole(entry))), rebuilt):
        assert (sampler.epoch, sampler.remaining(), sampler.ways, sampler.test_shots) == (1, [1, 2], 2, 1)
        assert_close(first_tasks.rest_of_epoch(sampler), entry["expected"])


def test_pickled_image_files_read_their_files(tmp_path):
    images = whole(STORED["files"])
    uses.write_class_folders(tmp_path / "images")
    images._directory = str(tmp_path)  # the folder in which it was made is gone
    assert (images.classes, images.paths[0].name, images.size, images.channels) == (["a", "b"], "0.png", (4, 4), 1)
    assert_close(uses.items(images), STORED["files"]["expected"])


@pytest.mark.parametrize("kind", STORED["checkpoints"])
def test_train_encoder_goes_on_from_its_checkpoint(tmp_path, kind):
    uses.write_class_folders(tmp_path)
    images = up.ImageFiles(tmp_path, 8) if kind.endswith("files") else uses.pixels(12, 8)
    (tmp_path / "run.pt").write_bytes(STORED["checkpoints"][kind]["file"])
    # A run that began anew would be stopped in its fifth step.
    found = uses.encoder_run(list(images) if kind.startswith("list") else images, tmp_path / "run.pt", stop_at=4)
    assert_close(found, STORED["checkpoints"][kind]["expected"])


def test_train_encoder_goes_on_with_the_first_default(tmp_path):
    stored = pickle.loads(lzma.decompress((ROOT / "tests" / "stored" / "release_0_2_default_run.xz").read_bytes()))
    (tmp_path / "run.pt").write_bytes(stored["file"])
    for _ in ("resumed", "finished"):
        found = uses.encoder_run(uses.pixels(12, 8), tmp_path / "run.pt", stop_at=4, default=True)
        assert_close(found, stored["expected"])


def test_its_checkpoint_is_still_refused_for_other_images(tmp_path):
    (tmp_path / "run.pt").write_bytes(STORED["checkpoints"]["tensor"]["file"])
    with pytest.raises(ValueError, match="checksum of their pixels"):
        uses.encoder_run(uses.pixels(12, 8) / 2, tmp_path / "run.pt")


@pytest.mark.parametrize(
    ("module", "function"),
    [("tasks.decoding", tasks.open_image), ("tasks.encoder.views", tasks.show_views), ("_student", mean_interval)],
)
def test_a_function_is_found_where_it_was(module, function):
    """A pickled `ImageFolder(root, loader=open_image)` names its loader so."""
    assert pickle.loads(f"cuniform_prior.{module}\n{function.__name__}\n.".encode()) is function


@pytest.mark.parametrize("name", STORED["results"])
def test_a_result_prints_as_it_did(name):
    expected = STORED["results"][name]["expected"].partition("\n\nTry next:")[0]
    assert str(whole(STORED["results"][name])) == expected.replace(" rows of ", " samples of ")


@pytest.mark.parametrize(("name", "result"), [("compare", "comparison"), ("sweep", "sweep")])
def test_a_results_file_resumes_without_training(tmp_path, name, result):
    (tmp_path / "results.json").write_text(STORED["result files"][name])
    resumed = getattr(uses, name)(lambda *_: pytest.fail("it trained again"), tmp_path / "results.json")
    assert resumed.scores == whole(STORED["results"][result]).scores
