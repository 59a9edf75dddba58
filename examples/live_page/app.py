"""A page that gets each user's own notifications straight from the broker.

    export HANMQ_TOKEN_SECRET=$(python -c "import secrets; print(secrets.token_hex(32))")
    hanmq serve &
    python examples/live_page/app.py      # then open http://localhost:8000/?user=alice
    curl -X POST 'localhost:8000/notify/alice?text=hello'

The app needs `fastapi` and `uvicorn`.
"""

import os
import time
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import jwt
import uvicorn
from fastapi import FastAPI, Query
from fastapi.responses import FileResponse, Response

from hanmq_client import Producer

SECRET = os.environ["HANMQ_TOKEN_SECRET"]
BROKER = os.environ.get("HANMQ_URL", "ws://localhost:9993/")


def sign(**grants: object) -> str:
    return jwt.encode({"exp": int(time.time()) + 600, **grants}, SECRET)


app = FastAPI()
producer = Producer(BROKER, "live-page", token=lambda: sign(sub="app", publish=["user.*"]))


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.get("/hanmq.js")
def client() -> Response:
    return Response((files("hanmq.server") / "dashboard/hanmq.js").read_bytes(), media_type="text/javascript")


@app.get("/token")
def token(user: Annotated[str, Query(pattern=r"^\w+$")]) -> dict[str, str]:
    # A real app takes the user from its own login. The pattern keeps `*`, `#` and `|` out of the grant.
    return {"url": BROKER, "token": sign(sub=user, subscribe=[f"user.{user}.#"])}


@app.post("/notify/{user}")
def notify(user: str, text: str) -> dict[str, int | None]:
    return {"pages": producer.send(text, f"user.{user}")}


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", "8000")))
