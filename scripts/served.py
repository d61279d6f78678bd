"""What the checks of real clients share: a server, and a picture to show it."""

import functools
import io
import os
import re
import subprocess
import threading
import unittest

from PIL import Image, ImageDraw

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@functools.cache
def serve(model: str, *more: str) -> str:
    """Starts a server that lasts until the tests end, and gives its URL."""
    flags = ["--model-id", model, "--port", "0", "--drain-delay", "0", "--image-detail", "low", *more]
    server = subprocess.Popen([os.environ["TENGEN_BINARY"], *flags], stderr=subprocess.PIPE, text=True)
    unittest.enterModuleContext(server)
    assert server.stderr is not None
    drain = threading.Thread(target=list, args=[server.stderr], daemon=True)

    def stop() -> None:
        server.terminate()
        # The pipe is closed next, and must have no reader by then.
        if drain.is_alive():
            drain.join()

    unittest.addModuleCleanup(stop)
    log = ""
    for line in server.stderr:
        if ready := re.search(r"Ready at (\S+)", line):
            drain.start()
            return ready[1]
        log += line
    raise RuntimeError(f"the server for {model} did not start:\n{log}")


def red_circle() -> bytes:
    picture, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), fill="red")
    picture.save(file, "PNG")
    return file.getvalue()
