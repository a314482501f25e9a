"""Every Python example in the README, the docs, the docstrings and `examples` runs."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import matplotlib as mpl
import pytest

from distkern import equality, independence, screen

mpl.use("Agg")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page):
    return re.findall(r"^```(python|pycon)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("module", [independence, equality, screen])
def test_docstrings_are_complete_and_pass_doctest(module):
    for name in module.__all__:
        text = getattr(module, name).__doc__
        assert ">>>" in text
        if inspect.isfunction(getattr(module, name)):
            assert re.search(r"Notes\n *-----\n.*References\n *-+\n[^\n]*\(\d{4}\)", text, re.S), (
                name
            )
        assert not re.search(r"^ *\{\w+\}$", text, re.M)
    assert doctest.testmod(module).failed == 0


@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_in_docs_run(page):
    names = {}
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(code, names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert doctest.DocTestRunner().run(session, clear_globs=False).failed == 0
            names = session.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def find_numbers(pattern, output):
    return [float(number) for number in re.findall(pattern, output, re.M)]


def verify_causal_graph(output):
    assert output.splitlines()[1:] == ["a --> c", "b --> c", "c --> d"]


def verify_drift_monitor(output):
    """The last 20 of 100 rows drift, from day 5 on."""
    alerts = re.findall(r"^day (\d).*drift.*\[(.*)\]", output, re.M)
    assert [day for day, _ in alerts] == ["5", "6", "7"]
    assert all(int(row) >= 80 for _, rows in alerts for row in rows.split(","))


def verify_drifted_frame(output):
    assert find_numbers(r"^Drift: p = (\S+)", output)[0] < 0.001
    pvalues = dict(re.findall(r"^ *([a-z]+) +\S+ +([\d.]+)$", output, re.M))
    is_drifted = {name: float(pvalue) <= 0.05 for name, pvalue in pvalues.items()}
    assert is_drifted == {"income": True, "age": False, "country": True, "member": False}
    assert find_numbers(r"30 most drifted rows, (\d+)", output)[0] >= 27


def verify_groups_against_control(output):
    pvalues = dict(re.findall(r"'(\w+)' +'control'.* (\S+) +\d+$", output, re.M))
    differs = {name: float(pvalue) <= 0.05 for name, pvalue in pvalues.items()}
    assert differs == {"setosa": True, "virginica": True, "versicolor": False}


def verify_iris(output):
    pvalues = dict(re.findall(r"^  (\S.*?) +statistic = .* p = (\S+)", output, re.M))
    assert len(pvalues) == 9
    assert {name for name, pvalue in pvalues.items() if float(pvalue) <= 0.05} == {
        "dHSIC",
        "distance multivariance",
        "energy distance",
        "ball divergence",
        "PERMANOVA",
    }


def verify_leading_indicator(output):
    assert re.findall(r"The (\w+) raise an error: serial", output) == ["levels", "differences"]
    assert find_numbers(r"at lag (-?\d+):", output) == [1]
    assert find_numbers(r"p = ([\d.]+)", output) == [round(7 / 202, 3)]


def verify_marker_genes(output):
    markers = dict(re.findall(r"^\d+ +([A-Z]+) +(\d+) ", output, re.M))
    assert markers == {"B": "0", "T": "1", "NK": "2"}
    by_cell, by_donor = map(str.split, re.findall(r"as units: \[([^]]*)\]", output))
    assert "3" in by_donor
    assert len(by_donor) <= 2 < len(by_cell)


def verify_rank_features(output):
    """The cultivar explains the dependence of proline, but not that of color intensity."""
    rows = re.findall(r"^(\w+) +\S+ +([\d.]+) +([\d.]+)$", output, re.M)
    assert len(rows) == 12
    assert [
        (name, float(overall) <= 0.05, float(stratified) <= 0.05)
        for name, overall, stratified in rows[:2]
    ] == [("proline", True, False), ("color_intensity", True, True)]


def verify_repeated_measures(output):
    by_year, by_firm = find_numbers(r"units +p = (\S+)", output)
    assert by_year <= 0.05 < by_firm
    rate_by_year, rate_by_firm = find_numbers(r"units +([\d.]+)$", output)
    assert rate_by_year > 0.5
    assert rate_by_firm < 0.1


def verify_select_features(output):
    by_distance, by_f_test = (
        set(find_numbers(r"(\d+) \(p", line)) for line in re.findall("picks (.*)", output)
    )
    assert by_distance == {3, 11, 20}
    assert by_f_test & by_distance == {20}


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_script_prints_expected_conclusions(script, capsys):
    """Each script in `examples` requires a `verify_<name>` function in this module."""
    verify_output = globals()[f"verify_{script.stem}"]
    if "causallearn" in script.read_text("utf-8"):
        pytest.importorskip("causallearn")
    runpy.run_path(str(script), run_name="__main__")
    verify_output(capsys.readouterr().out)
