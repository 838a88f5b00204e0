"""The tests' only way into an `LLM`. If the wiring changes, this file changes and the tests do not."""

from draftwood.core.batch import ForwardBatch
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.processing.input import InputProcessor
from draftwood.processing.run import run_all
from draftwood.text.grammars.vocabulary import Vocabulary


def loaded(llm):
    return llm._loaded


def inputs(llm):
    return InputProcessor(loaded(llm))


def engine(llm):
    return llm._driver.engine


def run(llm, generations):
    return run_all(llm._driver, generations)


def load(model, drafter="auto", **options):
    """A model with no engine. It gets a drafter only if one is named."""
    source = model if isinstance(model, ModelSource) else ModelSource(model)
    return LoadedModel(source, [], LoadOptions(drafter, **{"device": "cpu"} | options))


def forward(model, *slices, aux_layers=()):
    """One pass of a loaded model."""
    return model.target(ForwardBatch(slices), model.cache, aux_layers)


def vocabulary(llm):
    source = loaded(llm).source
    return Vocabulary(source.tokenizer, source.config.vocab_size, source.end_tokens)


def limit_caches(monkeypatch, target=None, drafter=None):
    """To this many pages, in the models that are loaded from now on."""
    if target:
        monkeypatch.setattr("draftwood.loading.loaded.cache_pages", lambda *_, **__: target)
    if drafter:
        monkeypatch.setattr("draftwood.drafters.network.cache_pages", lambda *_, **__: drafter)


def profile_briefly(monkeypatch):
    monkeypatch.setattr("draftwood.engine.profiler._MAX_SWEEPS", 1)
    monkeypatch.setattr("draftwood.engine.profiler._MAX_COST_RATIO", 0)
