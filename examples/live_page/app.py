"""A chat on one stream. Pages talk straight to the broker; this app only signs tokens and sends notifications.

    export HANMQ_TOKEN_SECRET=$(python -c "import secrets; print(secrets.token_hex(32))")
    hanmq serve --config examples/live_page/config.toml &
    python examples/live_page/app.py      # then open http://localhost:8000/?user=alice, and ?user=bob
    curl -X POST 'localhost:8000/notify/alice?text=hello'

The app needs `fastapi` and `uvicorn`.
"""

import json
import os
import time
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import jwt
import uvicorn
from fastapi import FastAPI
from fastapi.responses import Response
from fastapi.staticfiles import StaticFiles
from pydantic import StringConstraints

from hanmq_client import Producer

KEY = jwt.Key.load(os.environ["HANMQ_TOKEN_SECRET"], "HS256")
BROKER = os.environ.get("HANMQ_URL", "ws://localhost:9993/")
BROKER_FOR_PAGES = os.environ.get("PAGES_HANMQ_URL", BROKER)

# The pattern keeps `.`, `*`, `#` and `|` out of keys and grants.
User = Annotated[str, StringConstraints(pattern=r"^[\w-]{1,40}$")]


def sign(**grants: object) -> str:
    return jwt.encode({"exp": int(time.time()) + 600, **grants}, KEY)


app = FastAPI()
producer = Producer(BROKER, "live-page", token=lambda: sign(sub="app", publish=["user.*"]))


@app.get("/settings.js")
def settings() -> Response:
    return Response(f"export const broker = {json.dumps(BROKER_FOR_PAGES)};", media_type="text/javascript")


@app.get("/hanmq.js")
def client() -> Response:
    return Response((files("hanmq.server") / "dashboard/hanmq.js").read_bytes(), media_type="text/javascript")


@app.get("/token")
def token(user: User) -> str:
    # A real app takes the user from its own login.
    return sign(sub=user, publish=["room.*"], subscribe=["room.*", f"user.{user}"])


@app.post("/notify/{user}")
def notify(user: User, text: str) -> dict[str, bool]:
    return {"stored": bool(producer.send(text, f"user.{user}"))}


app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))

if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", "8000")))
