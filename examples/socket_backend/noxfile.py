"""Tests this backend: `nox`, or with the suite's arguments, `nox -- --quick -k flag`."""

import os

import nox

# rmacore is not on PyPI, so name its checkout, wheel or git URL.
RMACORE = os.environ.get("RMACORE_SOURCE", "../..")


@nox.session
def conformance(session: nox.Session) -> None:
    session.install(RMACORE, "pytest", ".")
    session.run("rmacore", "conformance", "socket", "--xfails=xfails.txt", *session.posargs)
