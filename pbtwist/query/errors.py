"""Defines the reasons why a query has no answer. The text is for the person who asked, and `status` is for HTTP."""


class QueryError(Exception):
    """The query is malformed, unless a subclass gives another reason."""

    status = 400


class QueryTooLarge(QueryError):
    status = 403


class BadField(QueryError):
    status = 404


class Gone(QueryError):
    """The table or the asynchronous query does not exist."""

    status = 410


class CannotStart(QueryError):
    """The process that would run the statement does not start, which is no fault of the statement."""

    status = 500


class Busy(QueryError):
    status = 503


class TooSlow(QueryError):
    status = 504


class Abandoned(QueryError):
    """Nobody waits for the answer any more."""

    status = 499
