"""The manual as a site, and its links as the repository shows them."""

import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.cli.reporting.browser import CHROMIUM, chromium
from tests.manual.pages import PAGES, ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A strict build fails on a page that the menu lacks, and on a link to a page or heading that does not exist."""
    folder = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_site_builds_and_its_pages_load_nothing_from_other_hosts(site):
    pages = list(site.rglob("*.html"))
    assert len(pages) >= len(PAGES)
    loads = re.compile(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="(?:\w+:)?//[^"]*')
    assert [found for page in pages for found in loads.findall(page.read_text())] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_in_the_repository(page):
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], (file, anchor)


def test_the_contributing_guide_names_files_that_exist():
    named = re.findall(r"`((?:dsl|compiler|runtime|cli|tests|docs)/[\w/.]*)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert len(named) > 20
    assert [path for path in named if "NAME" not in path and not (ROOT / path).exists()] == []


@pytest.mark.long
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_browser_searches_the_site_and_follows_the_path(site, tmp_path):
    home, problems = "http://manual.test/", []

    def serve(route):
        """From the built files, so that no request reaches a network."""
        file = site / re.sub(r"/$", "/index.html", urlsplit(route.request.url).path)[1:]
        if route.request.url.startswith(home) and file.is_file():
            route.fulfill(path=file)
        else:
            problems.append(route.request.url)
            route.abort()

    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(120_000)
        page.context.route("**/*", serve)
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(home)
        page.screenshot(path=tmp_path / "home.png")
        page.locator("article").get_by_role("link", name="Install", exact=True).click()
        for title in ("A first run", "Your own data and reward", "One GPU", "A cluster", "An agent"):
            page.locator("article p", has_text="Next:").get_by_role("link").click()
            page.locator("article h1", has_text=title).wait_for()
        page.screenshot(path=tmp_path / "agent.png")
        page.get_by_role("textbox", name="Search").press_sequentially("replay_routing")
        found = page.locator('.md-search-result__link[href*="#rl-on-mixtures"]')
        found.wait_for()
        page.screenshot(path=tmp_path / "search.png")
        found.click()
        page.locator("article h1", has_text="Models").wait_for()
        page.locator("article").get_by_role("link", name="deepseek_v3.dsl").click()
        page.locator("h3:target", has_text="specs/deepseek_v3.dsl").wait_for()
    assert problems == []
