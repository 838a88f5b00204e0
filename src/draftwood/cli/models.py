"""`draftwood list` and `draftwood pull`."""

import json

from draftwood.cli.options import Drafter, Json, Shared, with_shared
from draftwood.cli.terminal import print_table, say


def list_models(as_json: Json = False) -> None:
    """List the models on this machine, by the names that load them."""
    from draftwood.loading.installed import installed_models

    models = installed_models()
    if as_json:
        print(json.dumps([each._asdict() for each in models]))
    elif models:
        rows = [(each.name, f"{each.size / 1e9:.2f} GB", each.type) for each in models]
        print_table("Models on this machine", ["name", "size", "type"], rows, text_columns=(0, 2))
    else:
        say("There are no models in the hub's cache, Ollama or LM Studio. Get one with `draftwood pull MODEL`.")


@with_shared("drafter", "device", "lora", "revision")
def pull(shared: Shared, drafter: Drafter = "auto") -> None:
    """Download a model and its drafter, so that they run without the network."""
    from draftwood.loading.drafter_choice import DrafterChoice

    options = shared.load_options().checked()
    source = shared.open_model()
    choice = DrafterChoice(options.drafter, source)
    source.files.all_weight_files()
    say(f"Model: {source.name}")
    say(f"Drafter: {choice.fetch(options.device)}")
