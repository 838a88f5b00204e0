"""What both kinds of benchmark are given, and how they report."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwood.cli.options import Shared
from draftwood.core.params import SamplingParams
from draftwood.loading.options import LoadOptions
from draftwood.text.prompt_files import FilePrompt

FORMAT_VERSION = 1  # of the reports


@dataclass(frozen=True)
class BenchJob:
    shared: Shared
    loading: LoadOptions
    params: SamplingParams
    prompts: list[FilePrompt]
    prompt_source: Path | None  # a file, or the name of a set
    methods: list[str]
    batches: list[int]
    out: Path | None
    plot: Path | None

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self.params, name) for name in ("max_tokens", "temperature", "seed")}

    def report(self, results: Mapping[str, Any], draw: Callable[[Path], None], show: Callable[[], None]) -> None:
        recorded = ("dtype", "quantize", "kv_dtype", "lora", "raw", "template_options")
        settings = self.sampling | {name: getattr(self.shared, name) for name in recorded}
        settings["prompts"] = self.prompt_source and str(self.prompt_source)
        text = json.dumps({"version": FORMAT_VERSION, "model": self.shared.model, **settings, **results})
        if self.out:  # before printing, which a closed pipe would end
            self.out.write_text(text)
        if self.plot:
            draw(self.plot)
        if self.shared.as_json:
            print(text)
        else:
            show()


def interval_text(interval: tuple[float, float] | None) -> str:
    return "{:.2f}-{:.2f}".format(*interval) if interval else ""
