"""The report, in a real browser, and the memory's other views."""

import csv
import importlib
import json
import os
import shutil
from contextlib import contextmanager
from xml.etree import ElementTree

import igraph
import pytest

from comem_jax import Learner, cli
from comem_jax.common.files import write_files
from comem_jax.concepts.schema import RELATIONS
from comem_jax.memory import ConceptMemory
from comem_jax.memory.episode import packed
from comem_jax.report.atlas import Atlas
from comem_jax.report.page import report_files
from comem_jax.runs.inspecting import saved_memory
from comem_jax.runs.storage.workdir import Workdir
from tests.support import REPOSITORY, memory_settings, quick_config

pytestmark = pytest.mark.usefixtures("quick_runs")

NAMES = ['</script><img src="x" onerror="window.broken=1">', "=SUM(A1) & 'b' $^$"]
CONCEPTS = ['<b id="odd">"x" & y</b>', "=1+1", "</script><!--"]


@pytest.fixture(scope="module")
def learner(stream, tmp_path_factory):
    """Its task names, captions and concepts all look like markup."""
    folder = tmp_path_factory.mktemp("page")
    config = quick_config(report=True, train__keep="val", gate__confidence=0.1, memory__budget_mb=1)
    learner = Learner(config, folder / "run")
    for name, task in zip(NAMES, "ab", strict=True):
        data = shutil.copytree(stream / task, folder / task)
        rows = list(map(json.loads, (data / "train.jsonl").read_text().splitlines()))
        for row in rows[:20]:
            row["captions"] = ["=cmd() <i>a caption</i>"]
            row["triplets"] = [[CONCEPTS[0], "near", CONCEPTS[1]], [CONCEPTS[1], "on", CONCEPTS[2]]]
        (data / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        learner.learn(data, name=name)
    learner.folder = folder / "run"
    return learner


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not program:
        pytest.skip("needs Chromium: install it, or name the program in $CHROMIUM")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        arguments = [*quiet, "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@contextmanager
def opened(browser, path, width=1200):
    """Fails if the page logs or throws anything, or asks for anything but itself."""
    page, events = browser.new_page(viewport={"width": width, "height": 900}), []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.on("request", lambda r: r.url.startswith("data:") or events.append(r.url))
    page.goto(path.as_uri())
    yield page
    assert events == [path.as_uri()]
    page.close()


def click_on_canvas(page, name):
    where = (
        "name => { const c = concepts.find(c => c.name === name); return {x: c.left, y: c.top} }"
    )
    page.locator("canvas").click(position=page.evaluate(where, name))


@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_works_offline_and_keeps_names_as_text(browser, learner, width):
    with opened(browser, learner.folder / "report.html", width) as page:
        assert page.locator("#scores th[scope=col]").all_text_contents() == NAMES
        results = learner.results
        scores = [
            f"{score:.2f}" for row in (results["zero_shot"], *results["scores"]) for score in row
        ]
        assert page.locator("#scores td").all_text_contents() == scores
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.fill("#search", '"X" &')
        assert page.locator("#panel button").all_text_contents() == CONCEPTS[:1]
        page.click("#panel button")
        assert page.text_content("#panel h3") == CONCEPTS[0]
        assert f"{CONCEPTS[0]} near =1+1" in page.text_content("#panel")
        page.get_by_role("button", name="=1+1", exact=True).click()
        assert page.text_content("#panel h3") == "=1+1" and "mean of 5" in page.text_content(
            "#panel"
        )
        click_on_canvas(page, "star")
        assert page.text_content("#panel h3") == "star"
        assert not page.evaluate("window.broken") and not page.locator("#odd").count()


@pytest.mark.parametrize("width", [1200, 380])
def test_the_verdict_leads_and_the_data_shows_only_on_request(browser, learner, tmp_path, width):
    run, verdict = shutil.copytree(learner.folder, tmp_path / "run"), learner.results["verdicts"][1]
    assert cli.main(["report", str(run), "--examples"]) == 0
    for name, is_shown in (("report.html", False), ("report-with-examples.html", True)):
        with opened(browser, run / name, width) as page:
            assert page.text_content("#verdict b") == verdict["verdict"]
            assert (
                NAMES[1] in page.text_content("#verdict")
                and page.locator("#verdict").bounding_box()["y"] < 300
            )
            assert page.locator("#changes th[scope=row]").all_text_contents() == [
                f"{NAMES[1]} (new)",
                NAMES[0],
            ]
            queries = page.locator(".query").count()
            assert queries and page.locator(".query img").count() == queries * is_shown
            assert bool(page.locator(".query small").count()) == is_shown
            assert not page.locator("#diagnostics img").first.is_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_with_the_old_data_gone_the_headline_is_labelled_as_an_estimate(browser, stream, tmp_path):
    config = quick_config(report=True, memory__budget_mb=1, evaluate__watch=str(stream / "c"))
    Learner(config, tmp_path / "run").learn(data := shutil.copytree(stream / "a", tmp_path / "a"))
    shutil.rmtree(data)
    [moved] = Learner.load(tmp_path / "run").learn(stream / "b")["verdicts"][1]["estimates"][
        "tasks"
    ]
    with opened(browser, tmp_path / "run/report.html") as page:
        tiles = page.locator(".tile").all_text_contents()
        assert "n/a" not in "".join(tiles) and moved > 1
        assert tiles[1].startswith(f"≈ {moved:.0f}%") and "estimate" in tiles[1]
        assert page.locator("#scores th[scope=col]").all_text_contents() == [
            "a",
            "b",
            "c (watched)",
        ]


@pytest.mark.slow
def test_the_page_holds_8000_concepts(browser, learner, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    episode, memory = (
        importlib.import_module("memory_scale").episode,
        ConceptMemory(memory_settings()),
    )
    memory.restore(packed([episode(task, 8_000, 64_000, 104_000) for task in range(16)]))
    atlas = Atlas(memory, [relation.name for relation in RELATIONS])
    write_files(tmp_path, report_files(learner.results, [], quick_config().to_dict(), {}, atlas))
    assert len(atlas.concepts) == 8000 and (tmp_path / "report.html").stat().st_size < 10e6
    with opened(browser, tmp_path / "report.html") as page:
        page.fill("#search", "word7999")
        page.press("#search", "Enter")
        assert page.text_content("#panel h3") == "word7999"
        assert page.evaluate("document.querySelectorAll('*').length") < 2000


def test_the_report_is_rebuilt_from_the_workdir_alone(learner, tmp_path):
    run = shutil.copytree(
        learner.folder, tmp_path / "run", ignore=shutil.ignore_patterns("plots", "*.html")
    )
    assert cli.main(["report", str(run)]) == 0
    assert (run / "report.html").read_text() == (learner.folder / "report.html").read_text()
    assert len(list(run.glob("plots/*.png"))) == 7
    assert NAMES[1] in "".join(ElementTree.parse(run / "plots/scores.svg").getroot().itertext())


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_older_format_gets_a_report(tmp_path, version):
    run = shutil.copytree(REPOSITORY / f"tests/fixtures/format-{version}/run", tmp_path / "run")
    assert cli.main(["report", str(run)]) == 0
    assert "unfinished: 1 learned" in (run / "report.html").read_text()


def test_a_notebook_shows_the_plots(learner):
    shown = learner._repr_html_()
    assert shown.count('<img src="data:image/png') == shown.count("<img") == 7


def test_the_exports_keep_names_as_text(learner, tmp_path):
    for flag in ("graphml", "csv"):
        assert cli.main(["memory", str(learner.folder), f"--{flag}", str(tmp_path / flag)]) == 0
    texts = {element.text for element in ElementTree.parse(tmp_path / "graphml").iter()}
    assert texts >= {*CONCEPTS, NAMES[0]}
    graph = igraph.Graph.Read_GraphML(str(tmp_path / "graphml"))
    assert graph.vcount() == learner.results["memory"]["concepts"]
    assert len(graph.es.select(relation_ne="co-occurs")) == learner.results["memory"]["edges"]

    rows = list(csv.DictReader((tmp_path / "csv").read_text().splitlines()))
    assert {row["task"] for row in rows} == {NAMES[0], f"'{NAMES[1]}"}
    assert {row["concept"] for row in rows} >= {CONCEPTS[0], "'=1+1"}


def test_neighbours_are_the_episodes_counts_summed(learner):
    atlas = saved_memory(Workdir(learner.folder)).atlas
    [vertex], expected = atlas.find("Star"), {}
    for episode in atlas.episodes.values():
        for *ends, images in episode.cooccurrences.tolist():
            if atlas.concepts[vertex] in (pair := {episode.concepts[end] for end in ends}):
                [other] = pair - {atlas.concepts[vertex]}
                expected[other] = expected.get(other, 0) + images
    found = atlas.neighbours(vertex, 99)
    assert expected and {atlas.concepts[n.vertex]: n.images for n in found} == expected
    assert [n.images for n in found] == sorted(expected.values(), reverse=True)


def test_the_memory_reads_as_words(learner, capsys):
    def printed(*flags, code=0):
        assert cli.main(["memory", str(learner.folder), *flags]) == code
        return capsys.readouterr()[code]

    assert f"{learner.results['memory']['anchors']} anchors" in printed() and NAMES[1] in printed()
    assert NAMES[1] not in printed("--after=1")
    assert f"=1+1 on {CONCEPTS[2]}" in printed("--concept", "=1+1")
    assert "Did you mean: star" in printed("--concept=stars", code=1)
    lines = printed("--sample=20").splitlines()
    assert len(lines) == 20 and len(set(lines)) > 5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"memory__full_pool": 0, "memory__noise": 0.0}, "mean of 5 images' features."),
        (
            {"memory__full_pool": 20, "memory__noise": 1.25},
            "mean of at least 5 images' features, with noise added.",
        ),
    ],
)
def test_the_page_says_how_the_runs_anchors_were_made(learner, settings, words):
    atlas = Atlas(learner._run.method.memory, [relation.name for relation in RELATIONS])
    files = report_files(learner.results, [], quick_config(**settings).to_dict(), {}, atlas)
    assert words in files["report.html"]
