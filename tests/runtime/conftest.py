import pytest

from onnxcc.runtime import builder, native


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The models that the C compiler is run on, starting from an empty cache."""
    native.glue()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    built, build = [], builder.build_library

    def counted(sources, *arguments):
        built.append(sources)
        return build(sources, *arguments)

    monkeypatch.setattr(builder, "build_library", counted)
    return built
