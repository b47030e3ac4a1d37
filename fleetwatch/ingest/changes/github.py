"""Asks GitHub's REST API for the pull requests that have changed since a cursor."""

import http.client
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from datetime import timedelta
from email.message import Message
from urllib.parse import urljoin, urlsplit

import msgspec

from fleetwatch import display
from fleetwatch.ingest.changes.pulls import PullRequest
from fleetwatch.model import times
from fleetwatch.model.changes import Cursor
from fleetwatch.model.errors import Failure, UsageError

PUBLIC_API = "https://api.github.com"

_HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28", "User-Agent": "fleetwatch"}
_TIMEOUT_S = 30
_TRIES = 4
_LONGEST_WAIT_S = 60  # past this, the next call from cron goes on instead
_OVERLAP = timedelta(minutes=10)  # an update may show in the list a little after its time
_NEXT = re.compile(r'<([^>]+)>\s*;\s*rel="next"')


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: object) -> None:
        return None


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
    plain = url.isascii() and url.isprintable() and " " not in url and "@" not in parts.netloc
    return (parts.scheme, parts.hostname, port) if plain and parts.hostname else None


class GitHub:
    def __init__(self, api: str, repo: str, sleep: Callable[[float], None] = time.sleep) -> None:
        if not re.fullmatch(r"[\w-][\w.-]*/(?!\.+$)[\w.-]+", repo, re.ASCII):
            raise UsageError(f"--github takes OWNER/REPO, not {repo!r}")
        if not (origin := _origin(api)) or origin[0] not in ("http", "https"):
            raise UsageError("the GitHub address must be one such as https://github.example.com/api/v3")
        self._origin, self._repo, self._sleep = origin, repo, sleep
        self.source = f"{api.rstrip('/')}/repos/{repo.lower()}"
        self._first = f"{api.rstrip('/')}/repos/{repo}/pulls?state=all&sort=updated&direction=desc&per_page=100"
        names = ["GH_TOKEN", "GITHUB_TOKEN"]
        if origin != _origin(PUBLIC_API):
            names = ["GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN", *names]
        self._token = next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
        loopback = origin[1] in ("127.0.0.1", "localhost", "::1")
        if self._token and not (self._token.isascii() and self._token.isprintable()):
            raise UsageError("the GitHub token holds a character that no token has")
        if self._token and origin[0] == "http" and not loopback:
            raise UsageError("the GitHub token would travel unencrypted: give an https address")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if loopback else None), _NoRedirects)

    def updates(self, cursor: Cursor) -> Iterator[tuple[list[PullRequest], Cursor]]:
        """Each page, with the cursor that holds once it and the pages before it are stored."""
        if cursor.next_page:
            # An update only pushes the others further back, so going on from a page skips none that is older.
            for page, after in self._pass(cursor):
                yield page, (cursor := after)
        yield from self._pass(cursor)

    def _pass(self, cursor: Cursor) -> Iterator[tuple[list[PullRequest], Cursor]]:
        url: str | None = cursor.next_page or self._first
        top, asked = cursor.top, set()
        while url:
            asked.add(url)
            body, headers = self._get(url)
            try:
                page = msgspec.json.decode(body, type=list[PullRequest])
                updated = [times.iso_time(pull.updated_at or "") for pull in page]
            except ValueError:
                message = (
                    f"{self._origin[1]} did not answer as GitHub's API does; an Enterprise address ends in /api/v3"
                )
                raise Failure(message) from None
            top = top or max(updated, default=None)
            fresh = [
                p for p, at in zip(page, updated, strict=True) if not cursor.through or at >= cursor.through - _OVERLAP
            ]
            link = _NEXT.search(", ".join(headers.get_all("Link", [])))
            url = self._onward(url, link[1]) if link and len(fresh) == len(page) else None
            if url in asked:
                raise Failure(f"the pages of {self._repo} lead in a circle")
            done = Cursor(through=max(filter(None, (top, cursor.through)), default=None))
            yield fresh, Cursor(through=cursor.through, next_page=url, top=top) if url else done

    def _onward(self, url: str, target: str) -> str:
        try:
            return urljoin(url, target)
        except ValueError:
            raise Failure(f"{self._origin[1]} pointed to an address that is none") from None

    def _get(self, url: str) -> tuple[bytes, Message]:
        problem = ""
        for attempt in range(1, _TRIES + 1):
            if _origin(url) != self._origin:
                raise Failure(f"{self._origin[1]} pointed to another host, which is not asked: {url}")
            token = {"Authorization": f"Bearer {self._token}"} if self._token else {}
            wait = float(attempt)
            try:
                with self._opener.open(
                    urllib.request.Request(url, None, _HEADERS | token), timeout=_TIMEOUT_S
                ) as reply:
                    return reply.read(), reply.headers
            except urllib.error.HTTPError as error:
                with error:
                    problem = f"{self._origin[1]} answered {error.code} {_message(error)}"
                if 300 <= error.code < 400 and (moved := error.headers.get("Location")):  # a renamed repository
                    url = self._onward(url, moved)
                    continue
                if error.code < 500:
                    wait = self._wait_for_limit(error, problem)
            except (OSError, http.client.HTTPException) as error:
                problem = f"cannot reach {self._origin[1]}: {getattr(error, 'reason', error)}"
            if attempt < _TRIES:
                self._sleep(wait)
        raise Failure(problem)

    def _wait_for_limit(self, error: urllib.error.HTTPError, problem: str) -> float:
        """Raises unless the refusal is a rate limit that lifts soon."""
        after, reset = error.headers.get("Retry-After", ""), error.headers.get("X-RateLimit-Reset", "")
        advice = "" if self._token else "; set GITHUB_TOKEN"
        if error.code == 404:
            raise Failure(f"there is no repository {self._repo} at {self._origin[1]}, or it is private{advice}")
        if error.code not in (403, 429):
            raise Failure(f"{problem}{advice}")
        if after.isdecimal():
            wait = float(after)
        elif error.headers.get("X-RateLimit-Remaining") == "0" and reset.isdecimal():
            wait = max(float(reset) - time.time(), 0) + 1
        elif error.code == 429 or "rate limit" in problem.lower():
            wait = 60  # what GitHub asks for when it names no time
        else:
            raise Failure(f"{problem}{advice}")
        if wait > _LONGEST_WAIT_S:
            raise Failure(f"GitHub's rate limit is used up for the next {display.span(wait)}{advice}")
        return wait


def _message(error: urllib.error.HTTPError) -> str:
    try:
        return str(msgspec.json.decode(error.read(2**16))["message"])[:300]
    except (ValueError, KeyError, TypeError, OSError, http.client.HTTPException):
        return str(error.reason)
