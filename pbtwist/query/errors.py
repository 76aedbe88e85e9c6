"""Why a query has no answer. The text is for the person who asked."""


class QueryError(Exception):
    """Malformed."""

    status = 400


class QueryTooLarge(QueryError):
    status = 403


class BadField(QueryError):
    status = 404


class Gone(QueryError):
    """No such table, or no such query."""

    status = 410


class Busy(QueryError):
    status = 503


class TooSlow(QueryError):
    status = 504


class Abandoned(QueryError):
    """Nobody waits for the answer any more."""

    status = 499
