"""One reader can make the API server neither hold much text nor run out of threads."""

import asyncio
import threading

import httpx
import pytest
from airflow.api_fastapi.core_api import security
from pydantic import ValidationError

from airflow_flowopt.ui import routes
from airflow_flowopt.ui.what_if import WhatIf


@pytest.mark.parametrize("field", ["label", "engine"])
def test_a_what_if_takes_no_endless_names(field):
    with pytest.raises(ValidationError, match="at most"):
        WhatIf(steps=[{"label": "step", field: "x" * 100_000}])


def test_requests_that_wait_leave_the_servers_threads_free(monkeypatch):
    is_planned, entered, admitted = threading.Event(), [], []

    def slow_page():
        entered.append(1)
        is_planned.wait()
        return ""

    async def crowd():
        transport = httpx.ASGITransport(routes.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://server") as client:
            asked = [asyncio.create_task(client.get("/dags/d/page")) for _ in range(20)]
            while len(admitted) < len(asked) or not entered:
                assert not any(each.done() for each in asked)
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.2)  # For any that would still take a thread.
            held = len(entered)
            is_planned.set()
            return held, {answer.status_code for answer in await asyncio.gather(*asked)}

    monkeypatch.setattr(routes, "served_page", slow_page)
    monkeypatch.setattr(security.DagModel, "get_team_name", lambda _: None)
    monkeypatch.setattr(security, "_requires_access", lambda **_: admitted.append(1))
    monkeypatch.setitem(routes.app.dependency_overrides, security.get_user, lambda: None)
    try:
        held, statuses = asyncio.run(crowd())
    finally:
        is_planned.set()
    assert held <= 4
    assert statuses == {200}
