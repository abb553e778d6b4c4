"""The request handlers of the worker's HTTP server."""

import asyncio
import gzip
import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest

from streamer.diagnostics.timezone.offset import ZoneOffset
from streamer.engine.engine import Engine
from streamer.engine.timeline import PLOT_RANGES_MS, Timeline
from streamer.model.drift import Verdict
from streamer.model.metric_samples import MetricSamples
from streamer.model.report import Report
from streamer.web.changes import ChangeRequest, apply_change
from streamer.web.exposition import ExpositionRenderer
from streamer.web.json_encoding import JsonObject, serialize_json
from streamer.web.page import render_page
from streamer.web.permission import Permission
from streamer.web.plots import build_details, build_traces
from streamer.web.runbook import render_runbook
from streamer.web.status import build_drift_status, build_status, list_verdicts

_log = logging.getLogger(__name__)
_JSON_CONTENT_TYPE = "application/json"
_ENGINE_TIMEOUT_SECONDS = 20
# X-Frame-Options prevents clickjacking of the accept button.
_RESPONSE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}


class Worker(Protocol):
    """The worker's interface to the handlers. Every member is accessed from the server's thread."""

    @property
    def report(self) -> Report | None: ...
    @property
    def metric_samples(self) -> MetricSamples: ...
    @property
    def zone_offset(self) -> ZoneOffset | None: ...
    @property
    def timeline(self) -> Timeline: ...
    def get_health_problem(self) -> str | None: ...
    def get_readiness_problem(self) -> str | None: ...
    def submit_to_engine(self, function: Callable[[Engine], Any]) -> Future[Any]: ...
    def submit_change(self, change: ChangeRequest) -> None: ...


class Routes:
    def __init__(self, worker: Worker, permission: Permission) -> None:
        self._worker = worker
        self._permission = permission
        self._process_collector = ProcessCollector(registry=None)
        self._exposition_renderer = ExpositionRenderer()

    def build_route_table(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._handle_page),
            web.get("/runbook", self._handle_runbook),
            web.get("/metrics", self._handle_metrics),
            web.get("/healthz", self._handle_health),
            web.get("/readyz", self._handle_readiness),
            web.get("/api/status", self._handle_status),
            web.get("/api/drift", self._handle_drift),
            web.get("/api/traces", self._handle_traces),
            web.get("/api/details", self._handle_details),
            web.post("/api/accept", self._handle_accept),
            web.post("/api/undo", self._handle_undo),
        ]

    async def _handle_page(self, request: web.Request) -> web.Response:
        return _make_response(request, render_page(self._build_status()).encode(), "text/html; charset=utf-8")

    async def _handle_runbook(self, request: web.Request) -> web.Response:
        return _make_response(request, render_runbook().encode(), "text/html; charset=utf-8")

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        body = self._exposition_renderer.render_metrics(self._worker.report, self._worker.metric_samples)
        body += generate_latest(self._process_collector)
        return _make_response(request, body, CONTENT_TYPE_PLAIN_0_0_4)

    async def _handle_health(self, request: web.Request) -> web.Response:
        return _make_probe_response(self._worker.get_health_problem())

    async def _handle_readiness(self, request: web.Request) -> web.Response:
        return _make_probe_response(self._worker.get_readiness_problem())

    async def _handle_status(self, request: web.Request) -> web.Response:
        return _make_response(request, serialize_json(self._build_status()))

    async def _handle_drift(self, request: web.Request) -> web.Response:
        return _make_response(request, serialize_json(build_drift_status(self._worker.report)))

    async def _handle_traces(self, request: web.Request) -> web.Response:
        verdicts = [verdict for verdict in list_verdicts(self._worker.report) if verdict.labels == dict(request.query)]
        traces = await self._call_engine(lambda engine: build_traces(engine, verdicts)) if verdicts else []
        return _make_response(request, serialize_json(traces))

    async def _handle_details(self, request: web.Request) -> web.Response:
        labels = dict(request.query)
        range_ms = PLOT_RANGES_MS.get(labels.pop("view.range", ""))
        details = build_details(self._worker.report, self._worker.timeline, labels, range_ms)
        return _make_response(request, serialize_json(details))

    async def _handle_accept(self, request: web.Request) -> web.Response:
        labels, metric, verdicts = await self._read_change_request(request)
        firing_verdicts = [verdict for verdict in verdicts if verdict.drift]
        bound_messages = [message for verdict in firing_verdicts if (message := _describe_violated_bound(verdict))]
        if firing_verdicts and len(bound_messages) == len(firing_verdicts):
            raise web.HTTPConflict(text=bound_messages[0])
        accepted = await apply_change(self._worker.submit_change, lambda engine: engine.accept_drift(labels, metric))
        _log.info("Accepted as normal: %s of %r, at the request of %s", metric or "all metrics", labels, request.remote)
        return _make_response(request, serialize_json({"accepted": accepted, "still_firing": bound_messages}))

    async def _handle_undo(self, request: web.Request) -> web.Response:
        labels, metric, _ = await self._read_change_request(request)
        undone = await apply_change(self._worker.submit_change, lambda engine: engine.undo_acceptance(labels, metric))
        if not undone:
            raise web.HTTPConflict(text="there is no acceptance to undo for those labels and that metric")
        _log.info("Undid the acceptance of %s of %r, at the request of %s", metric or "all", labels, request.remote)
        return _make_response(request, serialize_json({"undone": undone}))

    async def _read_change_request(self, request: web.Request) -> tuple[dict[str, str], str | None, list[Verdict]]:
        """Authorizes an accept or undo request. Returns its labels, its metric and the verdicts that match them."""
        self._permission.authorize_request(request)
        labels, metric = _parse_change_body(await request.read())
        verdicts = [
            verdict
            for verdict in list_verdicts(self._worker.report)
            if labels.items() <= verdict.labels.items() and metric in (None, verdict.metric)
        ]
        if not verdicts:
            raise web.HTTPNotFound(text="nothing that is watched has those labels and that metric: see /api/drift")
        return labels, metric, verdicts

    def _build_status(self) -> JsonObject:
        worker = self._worker
        status = build_status(
            worker.report,
            worker.metric_samples,
            worker.get_health_problem() or worker.get_readiness_problem(),
            worker.zone_offset,
        )
        return status | {"accepting": self._permission.mode}

    async def _call_engine(self, function: Callable[[Engine], Any]) -> Any:
        """Runs `function` on the thread that owns the engine, and returns its result."""
        future = asyncio.wrap_future(self._worker.submit_to_engine(function))
        try:
            return await asyncio.wait_for(future, _ENGINE_TIMEOUT_SECONDS)
        except TimeoutError:
            raise web.HTTPServiceUnavailable(text="the worker is busy: try again") from None


def _make_response(request: web.Request, body: bytes, content_type: str = _JSON_CONTENT_TYPE) -> web.Response:
    headers = _RESPONSE_HEADERS | {"Content-Type": content_type}
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        body = gzip.compress(body, compresslevel=1)
        headers["Content-Encoding"] = "gzip"
    return web.Response(body=body, headers=headers)


def _make_probe_response(problem: str | None) -> web.Response:
    return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)


def _describe_violated_bound(verdict: Verdict) -> str | None:
    """Returns why accepting cannot end the open incident, if it violates a floor or a ceiling."""
    incident = verdict.incidents[-1]
    segment = " ".join(f"{name}={value}" for name, value in verdict.labels.items()) or "all lists"
    if incident.floor is not None:
        return (
            f"{verdict.metric} of {segment} is below its floor of {incident.floor:g}. "
            "Accepting cannot end that: raise the metric, or lower the setting drift_floor."
        )
    if incident.ceiling is not None:
        return (
            f"{verdict.metric} of {segment} is above its ceiling of {incident.ceiling:g}. "
            "Accepting cannot end that: lower the metric, or raise the setting drift_ceiling."
        )
    return None


def _parse_change_body(body: bytes) -> tuple[dict[str, str], str | None]:
    """Returns the labels and the metric in `body`. A metric of None stands for all metrics."""
    try:
        payload = orjson.loads(body)
    except orjson.JSONDecodeError:
        payload = None
    # An unknown key is an error, because ignoring a misspelled `metric` would accept all metrics.
    if isinstance(payload, dict) and payload.keys() <= {"labels", "metric"}:
        labels = payload.get("labels")
        metric = payload.get("metric")
        if isinstance(labels, dict) and isinstance(metric, str | None):
            return labels, metric
    raise web.HTTPBadRequest(text='expected JSON such as {"labels": {"model": "als"}, "metric": "novelty"}')
