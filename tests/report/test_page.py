"""The page in a real browser."""

import re

import pytest

import unghost
from unghost import admin
from unghost.report import files as rendering

from support import sql
from support.browser import browser
from support.journal_store import Journaled

OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
# WCAG's ratio between each text and the nearest background behind it.
LOWEST_CONTRAST = """() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(c => c / 255)
    .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  return Math.min(...[...document.body.querySelectorAll("*")].map(
    node => light(behind(node)) / light(getComputedStyle(node).color)));
}"""


@pytest.fixture(scope="module")
def chromium():
    with browser() as opened:
        yield opened


@pytest.fixture
def shown(chromium, made, tmp_path):
    """Opens the report, and at the end requires that it asked for nothing else and logged no error."""
    url, pages, seen = (tmp_path / "report.html").as_uri(), [], []

    def show(width=1100, **options):
        made()
        pages.append(page := chromium.new_page(viewport={"width": width, "height": 800}, **options))
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        page.goto(url)
        return page

    yield show
    for page in pages:
        page.close()
    assert set(seen) == {url}


def test_a_caution_shows_beside_its_status(memory, shown):
    memory.write("lunch", "soup", subjects=["ann", "bob"])
    memory.forget_subject("ann", reference="T-1")
    page = shown(width=360)
    assert page.inner_text(".verdict h2") == "Complete, with cautions"
    assert re.search(r"T-1.*also named somebody else.*Next:", page.inner_text("#cautions .case"), re.DOTALL)
    assert page.inner_text("#requests [data-label=Outcome]").split()[-2:] == ["erased", "shared"]
    assert page.evaluate(OVERFLOW) == 0


def test_it_says_everything_without_a_script(lived_in, shown):
    page = shown(java_script_enabled=False)
    assert page.locator(".tile dt").all_inner_texts() == ["Erased", "Hidden", "Waived", "Held", "Open", "Absent"]
    assert page.inner_text("#total-erased .records") == "3 records"
    case = page.inner_text("#open .case")
    wanted = ("T-open", "Overdue by 10 days", "40 days", "privacy@example.com", "residue", "Next: Purge the store")
    assert [text for text in wanted if text not in case] == []
    assert re.search(r"LEGAL-1.*T-held", page.inner_text("#holds"), re.DOTALL)
    assert page.locator("#retention td").all_inner_texts() == ["7", "1", "0"]
    assert [bar.bounding_box() and bar.bounding_box()["width"] > 100 for bar in page.locator("rect").all()].count(
        True
    ) == 1
    assert page.locator("#requests [scope=rowgroup]").all_inner_texts() == [
        "T-absent",
        "T-hidden",
        "T-held",
        "T-erased",
        "T-open",
    ]


def test_it_is_accessible_and_fits_a_phone(lived_in, across, home, shown):
    lived_in.forget("key", reference="T" * 200)
    sql(home, "UPDATE receipts SET envelope = x'00' WHERE reference = 'T-hidden'")
    page = shown(width=320)
    assert (page.inner_text("#total-failed .figure"), page.inner_text("header a")) == ("1", "Failed a check")
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    assert page.get_by_role("img", name="Under 1 s: 2 requests").count() == 1
    assert page.evaluate("[...document.links].filter(link => !document.querySelector(link.hash)).length") == 0
    for width in (320, 710, 900):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OVERFLOW) == 0


def test_it_prints(lived_in, shown):
    page = shown(width=688)  # A4, less the margins.
    page.emulate_media(media="print")
    assert (page.evaluate(OVERFLOW), page.is_visible("nav"), page.is_visible("#requests thead")) == (0, False, True)
    assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 3


def test_references_stay_text(memory, shown, monkeypatch):
    monkeypatch.setattr(rendering, "TABLE_ROWS", 1)
    markup = '</pre></bdi><img src="x.png"><script>document.title = 1</script>{{ 7 * 7 }}&amp;'
    memory.write("key", "v")
    memory.hold(key="key", reference=markup)
    for _ in range(2):
        memory.forget("key", reference=markup)
    page = shown()
    assert page.locator("img, script").count() == 0
    assert page.text_content("main").count(markup) == 5


def test_past_the_table_every_request_is_still_on_the_page(memory, shown, monkeypatch):
    monkeypatch.setattr(rendering, "TABLE_ROWS", 4)
    monkeypatch.setattr(rendering, "BLOCK_ROWS", 5)
    for number in range(12):
        memory.forget("key", reference=f"T-{number}")
    page = shown()
    assert re.findall(r"T-(\d+)", page.text_content("#requests")) == [str(number) for number in range(11, -1, -1)]
    assert "T-0" not in page.inner_text("#requests")
    page.locator("summary").last.click()
    assert "T-0" in page.inner_text("#requests")


def test_cases_are_in_order_of_deadline_and_a_cut_is_stated(memory, clock, shown, monkeypatch):
    monkeypatch.setattr(rendering, "CASES", 2)
    memory.hold(subject="ann", reference="LEGAL-1")
    for reference, namespace in (("T-old", "notes"), ("T-new", "chats"), ("T-urgent", "billing")):
        memory.write("key", "v", namespace=namespace, subjects=["ann"])
        memory.forget("key", namespace=namespace, reference=reference)
        clock.sleep(60)
    page = shown()
    assert page.locator(".case h3 bdi").all_inner_texts() == ["T-urgent", "T-old"]
    assert "the first 2 of 3" in page.inner_text("#holds")


def test_a_ticket_shows_its_worst_request_its_stores_and_its_waiver(across, memory, home, clock, shown, tmp_path):
    markup = "<img src=x.png><script>document.title = 1</script>"
    memory.forget("key", reference="T-other")
    with unghost.Guard(type(markup, (Journaled,), {})(tmp_path / "store"), home=home, clock=clock) as guard:
        guard.write("address", "12 Alder Lane, Denver")
        guard.forget("address", reference="T-across", purge=True)
    admin.waive(home, "T-across", reason=f"No list {markup}")
    page = shown()
    assert page.inner_text(".verdict h2") == "Closed, with waivers"
    assert page.inner_text("#total-waived .figure") == "1"
    assert f"No list {markup}" in page.inner_text("#waivers .case")
    ticket = page.locator(".tickets > tbody").first
    assert ticket.locator(".ticket").inner_text().split() == ["T-across", "waived", "2", "requests"]
    assert ticket.locator(".request .badge").all_inner_texts() == ["waived", "erased"]
    assert f"Store: {markup}" in ticket.inner_text()
    assert ticket.locator(".stores tbody tr").first.inner_text().split("\t") == [
        "tickets",
        "erased",
        "2",
        "there are no backups",
    ]
    assert page.locator("img, script").count() == 0
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
