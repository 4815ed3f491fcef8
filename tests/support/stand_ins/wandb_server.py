"""A stand-in for wandb's server on loopback. It keeps what the client sends, and answers a resume and an agent."""

import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

SWEEP = "search"
ENTITY = "default-team"
KEY = "0" * 40


@dataclass
class Run:
    fields: dict = field(default_factory=dict)
    """The variables of its UpsertBucket calls."""
    files: dict = field(default_factory=lambda: defaultdict(list))
    exit_code: int | None = None

    @property
    def history(self):
        return list(map(json.loads, self.files["wandb-history.jsonl"]))

    @property
    def summary(self):
        return json.loads((self.files["wandb-summary.json"] or ["{}"])[-1])

    @property
    def config(self):
        return {key: item["value"] for key, item in json.loads(self.fields["config"]).items()}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.bodies = [], []
        self.runs = {}
        """By entity/project/id."""
        self.sweep = None
        """The YAML that `wandb sweep` has sent."""
        self.trials = {}
        """The parameters that an agent is still to be given, by run id."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *arguments):
        self.shutdown()
        super().__exit__(*arguments)

    def answer(self, operation, variables):
        entity, project = variables.get("entity") or ENTITY, variables.get("project")
        path = f"{entity}/{project}/{variables.get('name')}"
        owner = {"id": "p", "name": project, "entity": {"id": "e", "name": entity}}
        match operation:
            case "Viewer":
                return {"viewer": {"id": "u", "entity": ENTITY, "username": "user", "teams": {"edges": []}}}
            case "UpsertBucket":
                run = self.runs.setdefault(path, Run())
                run.fields |= {key: value for key, value in variables.items() if value is not None}
                return {"upsertBucket": {"bucket": {**self._described(path), "project": owner}}}
            case "RunResumeStatus":
                return {"model": {**owner, "bucket": self._described(path) if path in self.runs else None}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
                return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
            case "UpsertSweep":
                self.sweep = variables["config"]
                owner["name"] = variables["projectName"]
                return {"upsertSweep": {"sweep": {"name": SWEEP, "project": owner}, "configValidationWarnings": []}}
            case "SweepWithRuns":
                return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "Heartbeat":
                is_busy = json.loads(variables["runState"]) or not self.trials
                return {"agentHeartbeat": {"commands": json.dumps([] if is_busy else [self._next_trial()])}}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":  # As if it had these bytes already.
                return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
        return {}

    def _next_trial(self):
        name = next(iter(self.trials))
        arguments = {key: {"value": value} for key, value in self.trials.pop(name).items()}
        return {"type": "run", "run_id": name, "program": yaml.safe_load(self.sweep)["program"], "args": arguments}

    def _described(self, path):
        run = self.runs[path]
        history = run.files["wandb-history.jsonl"]
        return {
            **{key: run.fields.get(key) for key in ("name", "displayName", "config", "tags")},
            "id": path,
            "sweepName": run.fields.get("sweep"),
            "wandbConfig": '{"t": {}}',
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "summaryMetrics": json.dumps(run.summary),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
        }

    def stream(self, path, body):
        run = self.runs[path]
        for name, chunk in body.get("files", {}).items():
            run.files[name][chunk["offset"] :] = chunk["content"]
        run.exit_code = body.get("exitcode", run.exit_code)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append(self.path)
        self.server.bodies.append(body)
        if self.path == "/graphql":
            query = json.loads(body)
            named = re.search(r"(?:query|mutation) (\w+)", query["query"])
            answer = {"data": self.server.answer(named and named[1], query.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.path.removeprefix("/files/").removesuffix("/file_stream"), json.loads(body))
        text = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_GET = do_POST

    def log_message(self, *_):
        pass
