"""The HTML page, in a real browser, and the placing of its boxes."""

import itertools
import re

import numpy as np
import small_models
from browser import evaluate, needs_chromium
from text_models import floats, parse

import onnxcc
from onnxcc.tools.inspect.graph_layout import arrange

SMALL = parse(
    """g (float[1, 3, height, width] x) => (float[] y) {
        [stem] a = Conv <strides = [2, 2]> (x, w)
        [middle] b = Conv(a, v)
        [last] y = Conv(b, v)
    }""",
    w=floats(8, 3, 3, 3),
    v=floats(8, 8, 3, 3),
)


@needs_chromium
def test_a_thousand_nodes_can_be_searched(tmp_path):
    blocks = "\n".join(
        f"[relu{k}] r{k} = Relu(t{k})  [add{k}] t{k + 1} = Add(r{k}, t{k // 7 * 7})"
        for k in range(500)
    )
    model = parse(f"g (float[n, 4] t0) => (float[] t500) {{ {blocks} }}")
    onnxcc.inspect(model, html=tmp_path / "page.html", shapes_only=True)
    seen = evaluate(
        tmp_path / "page.html",
        """
        const state = () => [one("#count").value, one("#selected b").textContent,
                             visible(one(".box.current"))];
        const result = {boxes: all(".box").length};
        type("ADD49"); result.first = state();
        enter(); result.second = state();
        click(all("#selected button").at(-1)); result.reader = state().slice(1);
        click(one("#out")); result.zoomed = state().slice(1);
        result.why = one("#selected pre").textContent;
        type("nothing"); result.none = [one("#count").value, all(".match").length];
        return result;
        """,
    )
    assert 'n is axis 0 of input "t0"' in seen.pop("why")
    assert seen == {
        "boxes": 1002,
        "first": ["1 of 11", "Add add49", True],
        "second": ["2 of 11", "Add add490", True],
        "reader": ["Relu relu491", True],
        "zoomed": ["Relu relu491", True],
        "none": ["no match", 0],
    }


@needs_chromium
def test_the_schedule_and_the_arena_lead_to_the_graph(tmp_path):
    page = tmp_path / "page.html"
    report = onnxcc.inspect(SMALL, html=page, time=True, input_shape="[1,3,9..40,9..40]")
    assert not re.search(r"https?:|\b(src|href)=|url\(|@import", page.read_text())
    seen = evaluate(
        page,
        """
        const chosen = (query) => { click(one(query)); return one("#selected b").textContent; };
        return [chosen('tr[data-name="middle"]'), chosen('#arena [data-name="a"]'),
                all("#arena rect").length, all("#schedule meter").length];
        """,
    )
    assert seen == ["Conv middle", "Conv stem", len(report.memory.regions), len(report.schedule)]
    assert all(layer.seconds > 0 for layer in report.schedule)


@needs_chromium
def test_a_search_finds_what_a_subgraph_holds(tmp_path):
    onnxcc.inspect(small_models.suppressor(), html=tmp_path / "page.html", shapes_only=True)
    script = 'type("identity"); return one("#selected b").textContent;'
    assert evaluate(tmp_path / "page.html", script) == "Loop end"


def test_no_box_covers_another_or_an_arrow():
    random = np.random.default_rng(0)
    sources = [[], [], []] + [random.integers(max(k - 9, 0), k, 2).tolist() for k in range(3, 200)]
    places, rows = arrange(sources), {}
    for place, earlier in zip(places, sources):
        assert all(0 < place.row - places[k].row <= len(places[k].lane) + 1 for k in earlier)
        rows.setdefault(place.row, []).append((place.x, 0.5))
        for row, x in enumerate(place.lane, place.row + 1):
            rows.setdefault(row, []).append((x, 0))
    for row in rows.values():
        for (a, reach), (b, other) in itertools.pairwise(sorted(row)):
            assert b - a > reach + other - 1e-9
