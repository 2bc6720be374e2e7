import sys

import pytest

from shardfmt.converters.rerun.code_hash import code_digest

WAYS = [
    "import mylib.deep.text\nf = lambda: mylib.deep.text.clean()",
    "def f():\n from mylib.deep import text\n return text.clean()",
    "def f():\n import mylib.front\n return mylib.front.clean()",
    "import mylib.front\nf = functools.partial(lambda m: m.front.clean(), mylib)",
    "from mylib import front\nf = lambda: getattr(front, 'CLEAN'.lower())()",
    "h = functools.singledispatch(lambda x: 0)\nh.register(str, lambda x: @)\nf = lambda: h('')",
    "def f(): return f.k\nf.k = @",
    "known = {'a': @}\nf = lambda: known.setdefault('b', known['a'])",
]


@pytest.mark.parametrize("way", WAYS)
def test_a_helper_counts_however_it_is_reached_but_comments_and_runs_do_not(
    tmp_path, monkeypatch, way
):
    def digest(value, comment):
        root = tmp_path / f"{value}{comment}"
        (root / "mylib/deep").mkdir(parents=True)
        (root / "mylib/deep/text.py").write_text(f"{comment}\ndef clean(): return {value}")
        (root / "mylib/front.py").write_text("from .deep.text import clean")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(root)
            exec("import functools\n" + way.replace("@", str(value)), scope := {})
            before = code_digest(scope["f"])
            assert scope["f"]() == value and code_digest(scope["f"]) == before
        for name in [name for name in sys.modules if name.startswith("mylib")]:
            del sys.modules[name]
        return before

    assert digest(1, "") == digest(1, "# A note") != digest(2, "")


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_the_libraries_of_another_environment_on_the_path_are_not_read(
    tmp_path, monkeypatch, folder
):
    (tmp_path / folder).mkdir()
    (library := tmp_path / folder / "borrowed.py").write_text("def clean(): return 1")
    monkeypatch.syspath_prepend(tmp_path / folder)
    exec("import borrowed\nf = lambda: borrowed.clean()", scope := {})
    before = code_digest(scope["f"])
    library.write_text("def clean(): return 22")
    del sys.modules["borrowed"]
    exec("import borrowed\nf = lambda: borrowed.clean()", scope := {})
    assert scope["f"]() == 22 and code_digest(scope["f"]) == before
    del sys.modules["borrowed"]
