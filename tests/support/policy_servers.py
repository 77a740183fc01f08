"""Servers on loopback that speak openpi's and GR00T's protocols, with packing of their own."""

import contextlib
import io
import threading

import msgpack
import numpy as np
import zmq
from websockets.sync.server import serve


def _openpi_pack(array):
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _openpi_unpack(members):
    if b"__ndarray__" in members:
        return np.frombuffer(members[b"data"], members[b"dtype"]).reshape(members[b"shape"])
    return members


@contextlib.contextmanager
def openpi_server(infer, key=None):
    """Yields its URL. `infer` may return bytes to send as they are, or None to hang up."""

    def handle(socket):
        socket.send(msgpack.packb({}))
        for message in socket:
            try:
                reply = infer(msgpack.unpackb(message, object_hook=_openpi_unpack))
            except Exception as error:
                socket.send(f"Traceback (most recent call last):\n{error!r}")
                socket.close(1011)
                return
            if reply is None:
                return
            socket.send(reply if isinstance(reply, bytes) else msgpack.packb(reply, default=_openpi_pack))

    def admit(socket, request):
        if key and request.headers.get("Authorization") != f"Api-Key {key}":
            return socket.respond(401, "")
        return None

    with serve(handle, "127.0.0.1", 0, compression=None, max_size=None, process_request=admit) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"openpi://127.0.0.1:{server.socket.getsockname()[1]}"


def _npy_pack(array):
    np.save(file := io.BytesIO(), array)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def _npy_unpack(members):
    return np.load(io.BytesIO(members["as_npy"])) if "__ndarray_class__" in members else members


def _numpy_pack(array):
    return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}


def _numpy_unpack(members):
    return np.frombuffer(members[b"data"], members[b"type"]).reshape(members[b"shape"]) if b"nd" in members else members


PACKINGS = {
    "npy": ("__ModalityConfig_class__", _npy_pack, _npy_unpack),
    "msgpack-numpy": ("__ModalityConfig__", _numpy_pack, _numpy_unpack),
}


@contextlib.contextmanager
def groot_server(get_action, modalities, packing="npy", key=None):
    """Yields its URL. `modalities` has the keys and the offsets of each kind."""
    tag, pack, unpack = PACKINGS[packing]
    config = {
        kind: {tag: True, "as_json": {"modality_keys": keys, "delta_indices": offsets}}
        for kind, (keys, offsets) in modalities.items()
    }
    done = threading.Event()

    def answer(request):
        if request.get("api_token") != key:
            return {"error": "Unauthorized: Invalid API token"}
        if request["endpoint"] == "get_modality_config":
            return config
        try:
            return [get_action(request["data"]["observation"]), {}]
        except Exception as error:
            return {"error": repr(error)}

    def run():
        while not done.is_set():
            if socket.poll(20):
                socket.send(msgpack.packb(answer(msgpack.unpackb(socket.recv(), object_hook=unpack)), default=pack))

    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        socket.linger = 0
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield f"gr00t://127.0.0.1:{port}"
        finally:
            done.set()
            thread.join()
