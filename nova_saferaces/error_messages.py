"""Turns an exception into one line that names its cause and no password."""

from __future__ import annotations

from collections.abc import Iterator
import re

from keystoneauth1 import exceptions as ks_exc
from oslo_config import cfg
from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_saferaces import errors

_URL_PASSWORD = re.compile(r'(://[^:/\s]*:)\S*@')
_LONGEST = 400
# MySQL's codes for a refused login, database, table and column.
_DENIED = (1044, 1045, 1142, 1143, 1698)
_DENIED_BY_POSTGRESQL = '42501'


def describe(error: BaseException) -> str:
    if isinstance(error, errors.Failure):
        return one_line(error)
    if isinstance(error, (db_exc.DBError, sa.exc.SQLAlchemyError)):
        return of_database('a database', error)
    if isinstance(error, cfg.Error):
        return f'bad configuration: {one_line(error)}'
    if isinstance(
        error, (ks_exc.ClientException, errors.PlacementUnavailable)
    ):
        return of_placement(error)
    if isinstance(error, OSError):
        return one_line(error)
    return f'{type(error).__name__}: {one_line(error)}'


def of_database(name: str, error: BaseException) -> str:
    """`name` is, for example, 'the API database'."""
    if isinstance(error, errors.Failure):
        return f'{name} is unreachable: {error}'
    for link in _chain(error):
        driver_error = getattr(link, 'orig', None)
        if driver_error is None or not driver_error.args:
            continue
        text = one_line(driver_error.args[-1])
        if is_denial(error):
            return f'{name} refused access: {text}'
        if isinstance(error, db_exc.DBConnectionError):
            return f'{name} is unreachable: {text}'
        return f'{name} failed: {text}'
    if isinstance(error, (sa.exc.ArgumentError, ValueError)):
        # Their text quotes the URL, or a piece of it.
        return f'the URL of {name} is malformed or names an unknown driver'
    return f'{name} failed: {one_line(error)}'


def is_denial(error: BaseException) -> bool:
    """Whether a database user lacks a right, which waiting will not cure."""
    return any(
        (driver_error.args and driver_error.args[0] in _DENIED)
        or getattr(driver_error, 'pgcode', None) == _DENIED_BY_POSTGRESQL
        for link in _chain(error)
        if (driver_error := getattr(link, 'orig', None)) is not None
    )


def of_placement(error: BaseException) -> str:
    text = one_line(error)
    links = list(_chain(error))

    def has(*kinds: type) -> bool:
        return any(isinstance(link, kinds) for link in links)

    if has(cfg.Error):
        return f'bad configuration for placement: {text}'
    if has(
        ks_exc.MissingAuthPlugin, ks_exc.OptionError, ks_exc.NoMatchingPlugin
    ):
        return f'the [placement] credentials are incomplete: {text}'
    if has(ks_exc.Unauthorized, ks_exc.Forbidden) or re.search(
        r'HTTP 40[13]\b', text
    ):
        return f'the [placement] credentials were refused: {text}'
    # It may be keystone that failed.
    urls = [e.url for e in links if isinstance(e, ks_exc.HttpError) and e.url]
    if urls:
        text = one_line(f'{text} from {urls[0]}')
    return f'placement is unavailable: {of_call(text)}'


def of_call(error: object) -> str:
    """Less the URL's query, and urllib3's account of its own objects."""
    pool = r' HTTPS?ConnectionPool.*?(\[Errno [^"\']*).*'
    return re.sub(r'\?\w+=\S*(?=: )', '', re.sub(pool, r' \1', str(error)))


def of_broker(name: str, error: BaseException) -> str:
    if isinstance(error, ValueError):
        # Its text quotes a piece of the URL.
        return f'the URL of {name} is malformed'
    text = one_line(error)
    if isinstance(error, cfg.Error) or 'transport driver' in text:
        return f'the URL of {name} is malformed: {text}'
    if re.search('ACCESS_REFUSED|NOT_ALLOWED', text):
        return f'{name} refused access: {text}'
    return f'{name} is unreachable: {text}'


def one_line(what: object) -> str:
    if isinstance(what, cfg.NoSuchOptError):
        # The name that it quotes is often the end of a password.
        return 'a value has a $ that names no option; write a plain $ as $$'
    text = (str(what).strip().splitlines() or [type(what).__name__])[0]
    text = _URL_PASSWORD.sub(r'\1***@', text)
    # A driver takes what follows an unescaped @ in a password for the host.
    text = re.sub(r"(server on ')[^']*@", r'\1***@', text)
    text = re.sub(r"LocationInfo\(.*?detail='(.*?)'\)", r'\1', text)
    return text[:_LONGEST]


def unquoted(name: object) -> str:
    """In our sentences, double quotes mark the commands that we suggest."""
    return str(name).replace('"', "'")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if not isinstance(error, BaseException):  # oslo.db may wrap text.
            return
        yield error
        error = (
            getattr(error, 'inner_exception', None)
            or error.__cause__
            or error.__context__
        )
