"""The report in a real browser, used as a reader would."""

import re

import pytest
from playwright.sync_api import expect

from tests.cli.reporting.browser import CHROMIUM, NAMES, chromium
from tests.cli.reporting.runs import plan_text, report, score, write_run
from tests.stored import unpack

pytestmark = pytest.mark.skipif(not CHROMIUM, reason=f"no browser: none of {', '.join(NAMES)} is on the PATH")

MARKUP = """--></data></script><script>document.title = "ran"</script><img src=x onerror="document.title = 'ran'">"""
STEPS = 40
# Row 0 earns only the format's reward, row 1 is learned, row 2 is forgotten and row 3 is easy.
REWARDS = (lambda step: [0.1, 0], lambda step: [step > 20, 0], lambda step: [step < 20] * 2, lambda step: [1, 1])


def samples():
    for step in range(1, STEPS + 1):
        for row, rewards in enumerate(REWARDS):
            prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"question {row}"}]
            for at, reward in enumerate(rewards(step)):
                # The padding spreads the samples over several blocks.
                text = MARKUP if row == 0 else f"answer {step}.{row}.{at} \ud800{' pad' * 1500} end"
                line = score(step, row, 2 * row + at, float(reward), prompt=prompt, completion=text)
                yield line | {"parts": {"format": 1, "odd": float("nan")}, "extra": {"why": f"verdict {step}/{row}"}}
                yield line | {"role": "style", "reward": 7}
        if step % 10 == 0:
            yield score(step, role="accuracy", data="holdout", prompt=MARKUP, origin=MARKUP, extra={MARKUP: MARKUP})


def metrics(steps, scale):
    for step in range(1, steps + 1):
        line = {"step": step, "seconds": 1, "actor/lr": 1e-5, "actor/loss": 1 / step, "reward/mean": scale * step}
        yield line | {f"actor/{MARKUP}": 1} | ({"accuracy": step / 100} if step % 10 == 0 else {})


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    first = write_run(folder / "first", list(metrics(STEPS, 1)), list(samples()), plan_text("experiment.steps=40"))
    changed = plan_text("experiment.steps=40", "actor.optimizer.lr=1e-3", change=("n = 8", "n = 4"))
    assert (
        report(first, write_run(folder / "second", list(metrics(30, 2)), plan=changed), "--out", folder).exit_code == 0
    )
    return folder / "report.html"


@pytest.fixture
def visit(browser):
    """Afterwards it checks that the page raised nothing and asked for nothing but itself."""

    def visit(file, tab=None):
        page.on("request", lambda it: it.url.startswith(file.as_uri()) or faults.append(it.url))
        page.goto(file.as_uri())
        if tab:
            open_tab(page, tab)
        return page

    faults = []
    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        page.on("pageerror", lambda it: faults.append(it.message))
        page.on("console", lambda it: it.type != "error" or faults.append(it.text))
        yield visit
    assert faults == []


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def column(page, position):
    return page.locator(f".choices td:nth-child({position})")


def figure(page, metric):
    return page.locator("figure", has=page.get_by_role("heading", name=metric, exact=True))


def point_at(page, metric, step):
    box = figure(page, metric).locator(".chart").bounding_box()
    page.mouse.move(box["x"] + 50 + (box["width"] - 70) * (step - 1) / (STEPS - 1), box["y"] + 50)


def test_it_finds_the_prompt_that_always_fails_and_shows_its_markup_as_text(visit, two_runs):
    page = visit(two_runs, "Prompts 1 always fails")
    expect(column(page, 2)).to_have_text(["question 0"])
    expect(page.locator(".sample > .text")).to_have_text([MARKUP] * 2)
    expect(page.locator(".speaker")).to_have_text(["system", "user"])
    expect(page.locator(".facts").first).to_have_text(re.compile(r"0\.1format 1odd .style 7.*5 tokens"))
    page.get_by_role("combobox", name="Reward").select_option("accuracy on holdout")
    for place in (".message .text", ".origin", "dt", "dd", "td.wide"):
        expect(page.locator(place)).to_have_text(MARKUP)
    assert (page.title(), page.locator("img").count(), page.locator("script").count()) == (
        "first, second · distrl",
        0,
        1,
    )


def test_prompts_are_told_apart_by_their_history(visit, two_runs):
    page = visit(two_runs, "Prompts")
    for kind, rows in (("Sometimes pass", ["1", "2"]), ("Always pass", ["3"]), ("Got worse", ["2"])):
        page.get_by_role("button", name=kind).click()
        expect(column(page, 1)).to_have_text(rows)
    page.locator(".steps").get_by_role("button", name=re.compile(r"^7\b")).click()
    expect(page.locator(".sample").first).to_contain_text("answer 7.2.0")
    page.get_by_role("button", name="Always fail").click()
    page.get_by_label("fails at").fill("0")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No prompt is of this kind.")).to_be_visible()


def test_groups_are_searched_filtered_and_sorted(visit, two_runs):
    page = visit(two_runs, "Samples")
    for query, steps in (("ANSWER 33.2.1", ["33"]), ("verdict 1/3", ["1"]), (r"/answer (2|39)\.1\.0/", ["39", "2"])):
        page.get_by_role("searchbox").fill(query)
        expect(column(page, 1)).to_have_text(steps)
    expect(page.locator("mark")).to_have_text("answer 39.1.0")
    page.get_by_role("button", name="reward", exact=True).click()
    page.get_by_role("button", name="reward", exact=True).click()
    expect(column(page, 4)).to_have_text(["0", "0.5"])
    page.locator(".list").press("ArrowDown")
    expect(page.locator(".detail")).to_contain_text("Step 39: 2 samples")
    page.get_by_role("searchbox").fill("question 1")
    expect(page.get_by_role("status")).to_have_text("40 of 160 groups")
    page.get_by_role("combobox", name="Show").select_option("No signal")
    expect(page.get_by_role("status")).to_have_text("20 of 160 groups")
    expect(page.locator(".detail")).to_contain_text("Step 1: 2 samples")
    page.locator(".fold").first.click()
    expect(page.locator(".sample").first).to_contain_text(f"{' pad' * 1500} end")


def test_curves_are_ordered_smoothed_and_lead_to_their_samples(visit, two_runs):
    page = visit(two_runs)
    names = ["reward/mean", "accuracy", "actor/loss", "actor/lr", f"actor/{MARKUP}", "seconds"]
    expect(page.locator("figure h3")).to_have_text(names)
    page.get_by_role("slider").fill("3")
    expect(figure(page, "reward/mean").locator(".latest > span")).to_have_text(["38", "56"])
    point_at(page, "reward/mean", 10)
    expect(page.locator("#tooltip")).to_have_text("Step 10second20smoothed 16first10smoothed 8")
    painted = "it => it.getContext('2d').getImageData(0, 0, it.width, it.height).data.join().includes('37,99,214,255')"
    assert figure(page, "accuracy").locator("canvas").evaluate(painted)
    point_at(page, "accuracy", 38)
    expect(page.locator("#tooltip")).to_have_text("Step 40first0.4second0.3at step 30")
    page.mouse.down()
    page.mouse.up()
    expect(column(page, 1)).to_have_text(["40"])
    expect(page.get_by_role("combobox", name="Reward")).to_have_value("accuracy on holdout")


def test_the_readers_choices_outlast_a_reload(visit, two_runs):
    page = visit(two_runs)
    expect(figure(page, "reward/mean").locator(".latest > span")).to_have_count(2)
    point_at(page, "reward/mean", 10.5)
    page.mouse.down()
    point_at(page, "reward/mean", 19.5)
    page.mouse.up()
    figure(page, "actor/lr").get_by_role("button", name="pin").click()
    page.get_by_role("button", name="step 30 of 40").click()
    page.get_by_role("combobox", name="Theme").select_option("dark")
    page.get_by_role("searchbox").fill("actor/l")
    expect(page.locator("figure")).to_have_count(2)
    page.reload()
    expect(page.locator("figure h3")).to_have_text(["actor/lr", "actor/loss"])
    expect(figure(page, "actor/lr").locator(".latest > span")).to_have_text(["1e-5"])
    expect(page.get_by_role("button", name="Steps 10 to 20")).to_be_visible()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_the_settings_that_differ_come_first(visit, two_runs):
    page = visit(two_runs, "Settings 2 differ")
    expect(page.locator("tbody").first.locator("tr")).to_have_text(
        ["Settings that differ2", "actor.optimizer.lr2e-050.001", "pipeline.rollout.generate.n84"]
    )


def test_runs_of_format_1_open_with_and_without_samples(visit, tmp_path):
    unpack(tmp_path)
    assert report(*(tmp_path / it for it in ("full", "lora", "ppo")), "--out", tmp_path).stderr == ""
    page = visit(tmp_path / "report.html")
    expect(figure(page, "reward/mean").locator(".latest > span")).to_have_count(2)
    open_tab(page, "Samples")
    page.get_by_role("searchbox").fill("count 3:")
    expect(page.locator(".message mark")).to_have_text("count 3:")
    expect(page.locator(".origin")).to_contain_text("questions.jsonl, row 4")
    open_tab(page, "Settings")
    expect(page.get_by_text("actor.lora.rank")).to_be_visible()
    page.get_by_role("button", name=re.compile("^full")).click(modifiers=["Shift"])
    open_tab(page, "Prompts")
    expect(page.get_by_text("No shown run has logged samples.")).to_be_visible()


def test_a_run_opens_before_its_first_step_has_ended(visit, tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    assert report(tmp_path, "--out", tmp_path).exit_code == 0
    expect(visit(tmp_path / "report.html").get_by_text("No shown run has ended a step yet.")).to_be_visible()
