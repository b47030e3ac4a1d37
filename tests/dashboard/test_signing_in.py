from playwright.sync_api import expect

from harness import as_operator


def test_only_an_operator_resumes_and_a_revoked_page_loses_its_sign_in(page, server, operator):
    def operate(name, /, **body):
        url = f"{server.url}/api/v1/operations/{name}"
        return page.request.post(url, data=body, headers=as_operator(server.url)).json()

    def resume_is_refused():
        page.get_by_label("Why it is safe").first.fill("let me")
        page.get_by_role("button", name="Resume").first.click()
        expect(page.locator(".refusal")).to_contain_text("Only an operator")

    cookies = page.context.cookies()
    page.context.clear_cookies()
    try:
        page.goto(f"{server.url}/gate")
        resume_is_refused()
        page.locator(".invite").get_by_role("link", name="Sign in").click()
        page.get_by_label("Token").fill(operate("create_token", role="viewer", name="reader")["token"])
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator(".footer")).to_contain_text("viewer token reader")
        resume_is_refused()
        operate("revoke_token", name="reader")
        expect(page.locator(".footer")).to_have_text("Sign in")
        expect(page.locator(".gate")).to_have_text("PAUSED")
    finally:
        page.context.add_cookies(cookies)
