"""What a code host or a repository says of a change. It is stored, so it may gain only optional fields."""

from fleetwatch.model.facts import Fact


class Change(Fact, frozen=True, kw_only=True):
    """A pull request or a commit, as of `at`. Its `id` is the same in every record of it."""
