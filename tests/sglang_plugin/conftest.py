import pytest


@pytest.fixture(scope="session")
def resolve():
    """Turns a model and flags into settled server arguments, as the launcher does."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    from sglang_plugin.options import current

    load_plugins()

    def resolve(model, *flags):
        server_args = prepare_server_args(["--model-path", str(model), *map(str, flags)])
        server_args.resolve_once()
        return current(server_args)

    return resolve
