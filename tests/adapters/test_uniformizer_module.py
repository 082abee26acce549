import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer, models

from adapters.host_checks import assert_same_state, isolated_accelerate  # noqa: F401
from adapters.sentence_models import ANCHORS, POSITIVES, cached, make_trainer, sentence_model
from support import assert_identical
from uniform_prior import Adversarial, UniformityRegularizer, Uniformizer
from uniform_prior.adapters.sentence_transformers import UniformizerModule

TEXTS = ANCHORS + POSITIVES
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def encoded(model):
    return model.encode(TEXTS, convert_to_tensor=True)


def loaded(folder, **options):
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True, trust_remote_code=True, **options)


@pytest.fixture
def model(tmp_path):
    model = sentence_model(tmp_path / "bert")
    return model.append(UniformizerModule(Uniformizer(width=5).fit(encoded(model))))


def test_the_model_encodes_through_it(model):
    bare = copy.deepcopy(model)
    del bare[-1]
    torch.testing.assert_close(encoded(model), model[-1].uniformizer(encoded(bare)))
    assert model.get_sentence_embedding_dimension() == 5
    assert_identical(encoded(pickle.loads(pickle.dumps(model))), encoded(model))


@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_saves_and_loads_with_the_model_and_is_never_rounded(model, dtype, safe_serialization, tmp_path):
    state = copy.deepcopy(model[-1].state_dict())
    model.to(dtype).save(str(tmp_path), create_model_card=False, safe_serialization=safe_serialization)
    again = loaded(tmp_path, model_kwargs={"dtype": dtype})
    assert_identical(encoded(again), encoded(model))
    assert_identical(again[-1].state_dict(), state)
    assert again[-1].uniformizer.width == 5
    # Saved models hold this name.
    stored = json.loads((tmp_path / "modules.json").read_text())[-1]["type"]
    assert stored == "uniform_prior.adapters.sentence_transformers.UniformizerModule"


def test_a_later_format_is_refused(model, tmp_path):
    model.save(str(tmp_path), create_model_card=False)
    path = tmp_path / "3_UniformizerModule" / "model.safetensors"
    save_file(copy.deepcopy(load_file(path)) | {"uniformizer.format_version": torch.tensor(99)}, path)
    with pytest.raises(ValueError, match="Upgrade uniform-prior"):
        loaded(tmp_path)


def test_the_model_trains_through_it_and_resumes(model, tmp_path):
    start, resumed = copy.deepcopy(model), copy.deepcopy(model)
    make_trainer(
        tmp_path, model, cached(model), regularizer=UniformityRegularizer(model[1], seed=0, divergence=Adversarial())
    ).train()
    trainer = make_trainer(
        tmp_path,
        resumed,
        cached(resumed),
        regularizer=UniformityRegularizer(resumed[1], seed=0, divergence=Adversarial()),
    )
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same_state(resumed.state_dict(), model.state_dict())
    assert_same_state(model[-1].state_dict(), start[-1].state_dict())
    assert not torch.allclose(encoded(model), encoded(start))


def test_each_route_of_a_router_can_end_with_its_own(tmp_path):
    bare = sentence_model(tmp_path / "bert")
    fits = {task: Uniformizer().fit(encoded(bare) + shift) for shift, task in enumerate(["query", "document"])}
    router = models.Router.for_query_document(*([*bare, UniformizerModule(fit)] for fit in fits.values()))
    SentenceTransformer(modules=[router], device="cpu").save(str(tmp_path / "routed"), create_model_card=False)
    for task, fit in fits.items():
        found = loaded(tmp_path / "routed").encode(TEXTS, task=task, convert_to_tensor=True)
        torch.testing.assert_close(found, fit(encoded(bare)))


def test_mistakes_are_named(model):
    with pytest.raises(TypeError, match="needs a fitted Uniformizer"):
        UniformizerModule(Uniformizer())
    with pytest.raises(ValueError, match="after the model's pooling"):
        encoded(SentenceTransformer(modules=[model[0], model[-1]], device="cpu"))
    with pytest.raises(TypeError, match="wrap it in UniformizerModule"):
        encoded(SentenceTransformer(modules=[model[0], model[1], model[-1].uniformizer], device="cpu"))
