"""A stdio server with no library, which starts in milliseconds. It is for tests of when servers start and end."""

import json
import os
import sys
import time

notes = []


def note(text):
    notes.append(text)
    return " ".join(notes)


TOOLS = {
    "add": lambda a, b: a + b,
    "note": note,
    "variable": lambda name: os.environ.get(name, "unset"),
    "die": lambda: os._exit(1),
    "freeze": lambda: time.sleep(60),
}


def answer(method, params):
    if method == "initialize":
        info = {"name": "small", "version": "1"}
        return {"result": {"protocolVersion": params["protocolVersion"], "capabilities": {}, "serverInfo": info}}
    if method == "tools/list":
        return {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}}
    if method == "tools/call":
        value = TOOLS[params["name"]](**params.get("arguments", {}))
        return {"result": {"content": [{"type": "text", "text": str(value)}]}}
    return {"error": {"code": -32601, "message": "Method not found"}}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], **answer(request["method"], request.get("params"))}
        print(json.dumps(reply), flush=True)
