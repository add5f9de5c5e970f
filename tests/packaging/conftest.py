from pathlib import Path

FOLDER = Path(__file__).parent


def pytest_ignore_collect(collection_path, config):
    """These take minutes and a package index, so they run only when named, as by `make test-install`."""
    named = ((config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args)
    return None if any(path.is_relative_to(FOLDER.resolve()) for path in named) else True
