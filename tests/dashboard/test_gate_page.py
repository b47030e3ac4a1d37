from playwright.sync_api import expect


def test_pause_probe_and_resume_each_need_a_note(visit, page, hostile):
    visit("/gate")
    expect(page.locator(".audit")).to_contain_text(hostile)
    page.get_by_label("Agent", exact=True).fill("by-button")
    page.get_by_role("button", name="Pause", exact=True).click()
    expect(page.locator(".refusal")).to_contain_text("Write a note")
    page.get_by_label("Why pause").fill("a freeze")
    page.get_by_role("button", name="Pause", exact=True).click()

    form = page.get_by_test_id("stForm").filter(has=page.get_by_role("heading", name="agent=by-button"))
    form.get_by_role("button", name="Resume").click()
    expect(form.locator(".refusal")).to_contain_text("Write a note")
    form.get_by_label("Why it is safe").fill("trying")
    form.get_by_role("button", name="Probe first").click()
    expect(form).to_contain_text("Probing: 0/3 done, 0 failed")
    form.get_by_label("Why it is safe").fill("thawed")
    form.get_by_role("button", name="Resume").click()
    expect(page.locator(".audit tbody tr").first).to_contain_text("thawed")
    expect(page.locator(".hold")).to_have_count(1)
