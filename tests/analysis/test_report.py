import os
import re
import shutil
from itertools import combinations, pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import log_loss

import entail_logic as el
from entail_logic.analysis.rule_graph import rule_graph
from entail_logic.data.scores import SparseScores
from entail_logic.logic.relations import Literal, Relation

SAMPLES = Path(__file__).parents[2] / "examples" / "data"
SPECIAL_NAMES = {
    "river": '</script><img src=x onerror="document.title=1">',
    "sea": r"$\frac{$ & {{ 7 * 7 }}",
    "sky": "two\nlines\x00",
    "night": "夜 " + "long " * 30,
}
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def photos():
    Y, P = (pd.read_csv(SAMPLES / name, index_col=0) for name in ("tags.csv", "scores.csv"))
    Y, P = Y.rename(columns=SPECIAL_NAMES), P.rename(columns=SPECIAL_NAMES)
    rules = el.mine(Y, method="paper")
    return rules, Y, P, el.report(rules, Y, P)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    flags = ["--disable-gpu", "--disable-quic", "--disable-component-update", "--disable-sync"]
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # root cannot use the sandbox
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=chromium, args=flags, chromium_sandbox=not as_root
        )


def build_implications(pairs, strength=1.0):
    return tuple(
        Relation("implies", tuple(map(Literal, pair)), strength=strength) for pair in pairs
    )


def iterate_nodes(picture):
    """Each drawn label's name and its box on the page."""
    for block in ElementTree.fromstring(picture.svg).findall(f"{SVG}g"):
        left, y_offset = map(float, block.get("transform").removeprefix("translate(")[:-1].split())
        for node in block.findall(f"{SVG}g"):
            x, y, width = (float(node.find(f"{SVG}rect").get(key)) for key in ("x", "y", "width"))
            yield node.findtext(f"{SVG}title"), left + x, left + x + width, y_offset + y


def test_the_page_in_a_browser(photos, browser, tmp_path):
    rules, *_, report = photos
    report.save(path := tmp_path / "report.html")
    page, errors, requests = browser.new_page(), [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    rows = page.locator("#rules tbody tr:visible")

    page.click("#rules th:has-text('Support')")
    supports = sorted((rule.evidence.support for rule in rules.relations), reverse=True)
    assert rows.locator("td:nth-child(3)").all_inner_texts() == list(map(str, supports[:15]))
    page.fill("#rules input", "WATER implies")
    about_water = [rule for rule in rules.relations if "water" in rule.labels]
    assert rows.count() == sum(rule.kind == "implies" for rule in about_water) > 0
    page.locator("#graph .node", has_text="onerror").first.click()
    assert (
        rows.count() == sum(SPECIAL_NAMES["river"] in rule.labels for rule in rules.relations) > 0
    )
    assert SPECIAL_NAMES["river"] in rows.first.inner_text()

    assert (page.title(), page.locator("img").count()) == ("Label rules", 0)
    assert (errors, requests) == ([], [path.as_uri()])


def test_a_large_page_scrolls_to_a_label_and_shows_more(browser):
    page = browser.new_page()
    page.set_content(
        el.report(
            el.Rules._from_relations(build_implications((f"n{n}", "all") for n in range(499)))
        ).html
    )
    page.fill("#rules input", "n98")
    match, panel = (page.locator(each).bounding_box() for each in (".match", ".panel"))
    assert panel["y"] <= match["y"] <= panel["y"] + panel["height"] < 1000
    page.fill("#rules input", "")
    page.click("text=show all of it")
    assert page.locator(".panel").bounding_box()["height"] > 499 * 20
    page.click("text=Show more")
    assert page.inner_text("#rules .pagination") == "Showing 60 of 499."


def test_search_counts_filters_finds_undrawn_rules_and_survives_back(browser, tmp_path):
    pairs = [el.exclusive([f"a{index}", f"b{index}"]) for index in range(30)]
    soft = el.Rules._from_relations(build_implications([("red wine", "a29"), ("tea", "a29")], 0.8))
    el.report([*pairs, soft]).save(path := tmp_path / "rules.html")
    (other := tmp_path / "other.html").write_text("<p>Another page</p>")
    page = browser.new_page()
    page.goto(path.as_uri())
    status, rows = page.locator("#rules .status"), page.locator("#rules tbody tr:visible")
    assert status.inner_text() == "32 rules. 6 are in the table only."
    page.fill("#rules input", "a29")
    assert (status.inner_text(), rows.count()) == (
        "3 of 32 rules match. 1 is in the table only.",
        3,
    )
    assert page.locator("#graph svg:visible").count() == 1
    page.select_option("#rules select", "hard")
    assert rows.locator(".label").all_inner_texts() == ["a29", "b29"]
    page.select_option("#rules select", "soft")
    page.fill("#rules input", 'A2 "red wine"')
    assert status.inner_text() == "1 of 32 rules matches."
    page.goto(other.as_uri())
    page.go_back()
    page.wait_for_selector("text=1 of 32 rules matches.")
    assert (page.input_value("#rules input"), rows.count()) == ('A2 "red wine"', 1)


def test_a_main_cause_links_to_its_rule_whatever_the_search(photos, browser, tmp_path):
    photos[-1].save(path := tmp_path / "report.html")
    page = browser.new_page()
    page.goto(path.as_uri())
    page.fill("#rules input", "no such label")
    cause = page.locator("#rows td div:has(a)").first
    named = cause.locator(".label").all_inner_texts()
    cause.locator("a").click()
    row, rows = page.wait_for_selector("#rules tr.linked"), page.locator("#rules tbody tr:visible")
    assert rows.locator(".label").all_inner_texts()[:4] == named
    assert 0 < row.bounding_box()["y"] < page.viewport_size["height"]
    page.go_back()
    page.wait_for_selector("#rules tr.linked", state="detached")
    assert rows.count() == 0


def test_the_graph_works_from_the_keyboard(browser):
    page = browser.new_page()
    page.set_content(el.report(el.hierarchy({"cat": "pet", "dog": "pet"})).html)
    page.focus("#rules select")
    for key in ("Tab", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert page.input_value("#rules input") == '"dog"'
    assert page.inner_text("#rules .status") == "1 of 2 rules matches."


def test_narrow_viewport_dark_theme_and_print_layouts(photos, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800}, color_scheme="dark")
    page.set_content(photos[-1].html)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    short = page.locator(".label:visible", has_text=re.compile(r"^\w+$"))
    assert max(short.evaluate_all("all => all.map(each => each.offsetHeight)")) < 30
    texts = page.locator(".plots text:not([transform])")
    boxes = texts.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
    assert all(box["height"] >= 12 and box["left"] > 8 and box["right"] < 382 for box in boxes)

    def get_brightness(selector, style):
        color = page.locator(selector).first.evaluate(f"each => getComputedStyle(each).{style}")
        return np.mean(list(map(int, re.findall(r"\d+", color)[:3])))

    assert (
        get_brightness("section", "backgroundColor")
        < 60
        < 140
        < get_brightness(".plots text", "fill")
    )
    page = browser.new_page(color_scheme="dark")
    page.set_content(el.report(el.hierarchy({f"n{n}": "all" for n in range(40)})).html)
    assert page.locator("tbody tr:visible").count() == 15
    page.emulate_media(media="print")
    assert page.locator("tbody tr:visible").count() == 40
    assert get_brightness("section", "backgroundColor") == 255


def test_a_rule_file_is_measured_as_it_stands(photos):
    rules, Y, P, report = photos
    corrected = el.compile(rules).correct(P)[Y.columns]
    loss = log_loss(Y.to_numpy().ravel(), corrected.to_numpy().ravel())
    assert f"<strong>{loss:.4f}" in report.html


def test_changes_are_the_largest_and_in_descending_order(photos):
    rules, Y, P, report = photos
    changes = (el.compile(rules).correct(P)[Y.columns] - P).abs().stack().nlargest(20)
    row_ids = re.findall(r'<td class="row-id">(.*?)</td>', report.html)
    assert row_ids == [str(row_id) for row_id, _ in changes.index]


def test_the_main_cause_is_the_largest_part_of_the_explanation():
    Y, P = (pd.read_csv(SAMPLES / name, index_col=0) for name in ("tags.csv", "scores.csv"))
    rules = el.Corrector().fit(P[:200], Y[:200]).rules_
    circuit, html = el.compile(rules), el.report(rules, Y[200:], P[200:]).html
    pattern = r'data-label="(\w+)">\w+</span></td><td class="row-id">(\d+)<.*?<div>(\S+) from'
    entries = re.findall(pattern, html, re.DOTALL)
    assert len(entries) == 20
    for label, row_id, printed in entries:
        parts = el.explain(circuit, P.loc[[int(row_id)]], label)
        values = [
            parts.calibrated - parts.before,
            *parts.others.values(),
            *parts.contributions.values(),
        ]
        largest = max(values) if parts.after > parts.before else min(values)
        assert printed == f"{largest:+.2f}"


def test_a_labels_per_row_cause_is_a_short_phrase(photos):
    _, Y, P, _ = photos
    rules = el.parse_rules("labels_per_row(0, [1, 1, 0.1, 0.01, 0.001, 0.0001, 0.00001]).")
    causes = el.report(rules, Y, P).html.split('id="rows"')[1]
    assert '<span class="keyword">labels per row</span> </div>' in causes


def test_duplicate_rows_are_counted_and_explained(photos):
    rules, Y, P, report = photos
    Y, P = (pd.concat([table, table[:50]], ignore_index=True) for table in (Y, P))
    assert "copies of another row: 50." in el.report(rules, Y, P).html
    assert "copies of another row" not in report.html


def test_following_a_link_twice_scrolls_both_times(photos, browser, tmp_path):
    photos[-1].save(path := tmp_path / "report.html")
    page = browser.new_page()
    page.goto(path.as_uri())
    for link, target in [("#rows td a", "#rules tr.linked"), ("nav a[href='#labels']", "#labels")]:
        for _ in range(2):
            page.locator(link).first.click()
            page.wait_for_function(
                """selector => {
                    const top = document.querySelector(selector)?.getBoundingClientRect().top;
                    return top >= 0 && top < innerHeight;
                }""",
                arg=target,
                timeout=5000,
            )


def test_labels_with_few_rows_sort_last_and_intervals_are_in_range(photos, browser):
    rules, Y, P, _ = photos
    Y, P = Y[:90], P[:90]
    page = browser.new_page()
    page.set_content(el.report(rules, Y, P).html)
    rows, few_count = page.locator("#labels tbody tr"), int((Y.sum() < 20).sum())
    assert 0 < few_count < Y.shape[1]
    for _ in range(2):
        page.click("#labels th:has-text('AP change')")
        is_few = rows.evaluate_all("rows => rows.map(row => row.matches('.low-support'))")
        assert is_few == [False] * (Y.shape[1] - few_count) + [True] * few_count
    intervals = " ".join(rows.locator("td:nth-child(6)").all_text_contents())
    assert max(map(float, re.findall(r"\d+\.\d+", intervals))) <= 1


def test_quoted_search_ignores_case_and_the_kind_filter_hides_edges(browser):
    rules = el.hierarchy({"sea": "water", "seal": "animal", "Seal": "stamp"})
    page = browser.new_page()
    page.set_content(el.report(rules + el.implies("boat", "water", strength=0.8)).html)
    labels = page.locator("#rules tbody tr:visible .label")
    for query, expected in [('"Sea"', ["sea", "water"]), ('"Seal"', ["Seal", "stamp"])]:
        page.fill("#rules input", query)
        assert labels.all_inner_texts() == expected
    page.fill("#rules input", "water")
    for kind, expected in [("hard", {"sea", "water"}), ("soft", {"boat", "water"})]:
        page.select_option("#rules select", kind)
        assert set(page.locator("#graph .node:visible text").all_text_contents()) == expected
        assert page.locator("#graph .arrowhead:visible").count() == 1


def test_long_row_ids_leave_the_cause_on_screen(photos, browser):
    rules, Y, P, _ = photos
    Y, P = (table.rename(lambda row_id: f"{row_id}{'abcdef' * 25}") for table in (Y, P))
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_content(el.report(rules, Y, P).html)
    box = page.locator("#rows .cause").first.bounding_box()
    assert box["width"] > 200
    assert box["x"] + box["width"] < 1280


def test_weights_fitted_on_these_rows_get_the_metrics_of_evaluate_in_any_order(photos):
    Y, P = (table[:150] for table in photos[1:3])
    result, fitted = el.evaluate(Y=Y, probabilities=P), el.Corrector().fit(P, Y).rules_
    html = el.report(fitted, Y[::-1], P[::-1]).html
    assert result.verdict in html
    for metric in result.deciding_metrics:
        row = result.summary.loc[metric, "calibrated"]
        assert f"<strong>{row['mean']:.4f}" in html
        assert f"[{row['low']:+.4f}, {row['high']:+.4f}]" in html
    assert html.count('class="low-support"') == (Y.sum() < 20).sum() > 0


def test_top_k_scores_with_unknown_and_most_specific_labels():
    Y, P = (pd.read_csv(SAMPLES / name, index_col=0)[:150] for name in ("tags.csv", "scores.csv"))
    listed = Y.assign(water=Y["water"] - Y["sea"], person=Y["person"].where(Y["sky"] == 0))
    top_scores = SparseScores(tuple(P), sparse.csr_array(P.where(P.rank(axis=1) > 5, 0)), P.index)
    with pytest.warns(el.EntailWarning, match=f"Added {Y['sea'].sum()} labels"):
        html = el.report(SAMPLES / "taxonomy.tsv", listed, top_scores).html
    true_rows = dict(
        re.findall(r'data-label="(\w+)">\w+</span></td><td class="number[^>]*>(\d+)<', html)
    )
    assert int(true_rows["water"]) == Y["water"].sum()
    assert int(true_rows["person"]) == listed["person"].sum()
    assert not re.search(r"\bnan\b", html)


def test_each_kind_of_rule_is_described_and_terms_have_their_names(tmp_path):
    terms = "[Term]\nid: X:1\nname: eye\n\n[Term]\nid: X:2\nname: lens\nis_a: X:1\n"
    (ontology := tmp_path / "x.obo").write_text(terms)
    rule_text = 'excludes("X:1", ["a", "b"]). never(["p", no("a"), no("b")]).'
    rule_text += " labels_per_row(1, [1, 0.5, 0.1])."
    rules = el.load_rules(ontology, el.parse_rules(rule_text), labels=["X:1", "X:2", "a", "b", "p"])
    report = el.report(rules)
    cells = re.findall(r'<td class="wide".*?>(.*?)</td>', report.html)
    assert sorted(" ".join(re.sub("<.*?>", "", cell).split()) for cell in cells) == [
        "X:1 eye excludes a b",
        "X:2 lens implies X:1 eye",
        "labels per row (a weight for each number: ≤1→1, 2→0.5, ≥3→0.1)",
        "p needs one of a b",
    ]
    assert {name for name, *_ in iterate_nodes(report.pictures["graph"])} == {
        "X:1 eye",
        "X:2 lens",
        *"abp",
    }


def test_pictures_are_well_formed_and_names_stay_text(photos):
    *_, report = photos
    texts = {
        name: "".join(ElementTree.fromstring(picture._repr_svg_()).itertext())
        for name, picture in report.pictures.items()
    }
    assert list(texts) == ["graph", "gain", "calibration"]
    assert SPECIAL_NAMES["sea"] in texts["graph"]
    assert SPECIAL_NAMES["sea"] in texts["gain"]
    assert "<script" not in report._repr_html_()


@pytest.mark.parametrize("seed", range(8))
def test_every_label_is_drawn_and_none_overlap(seed):
    rng = np.random.default_rng(seed)
    names = [f"label {'x' * rng.integers(12)}{index}" for index in range(60)]
    pairs = [rng.choice(names, 2, replace=False).tolist() for _ in range(20 + 10 * seed)]
    rules = el.Rules._from_relations(
        build_implications(pairs[::2]) + build_implications(pairs[1::2], 0.9)
    )
    drawn = list(iterate_nodes(rule_graph(rules)))
    assert {name for name, *_ in drawn} == set(rules.labels)
    for (_, left, right, y_offset), (_, other_left, other_right, other_y_offset) in combinations(
        drawn, 2
    ):
        assert right <= other_left or other_right <= left or abs(y_offset - other_y_offset) >= 20


def test_a_very_deep_hierarchy_and_no_rules_at_all():
    chain = build_implications(pairwise(map(str, range(1500))))
    assert len(list(iterate_nodes(rule_graph(el.Rules._from_relations(chain))))) == 1500
    assert "no rules to draw" in el.report(el.Rules()).html


def test_the_command(cli, tmp_path):
    data = [SAMPLES / "tags.csv", "--probabilities", SAMPLES / "scores.csv"]
    assert cli("report", *data, "-o", tmp_path / "fitted.html", "--svg").code == 0
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {
        "fitted.html",
        *(f"fitted-{n}.svg" for n in ("graph", "gain", "calibration")),
    }
    assert "each fold has its own" in (tmp_path / "fitted.html").read_text(encoding="utf-8")
    (rules := tmp_path / "user.pl").write_text('implies("cat", "pet").')
    assert cli("report", rules, "-o", tmp_path / "user.html").code == 0
    assert "2 labels · 1 hard rule<" in (tmp_path / "user.html").read_text(encoding="utf-8")
    assert "would change the input" in cli("report", rules, "-o", rules).err
    assert "nothing to report" in cli("report", "-o", tmp_path / "none.html").err
