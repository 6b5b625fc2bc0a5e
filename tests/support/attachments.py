"""Images and PDFs of a chosen size, as content blocks."""

import base64
import io

import pypdf

from advisor_fsm.testing.proofs.judge import picture


def encoded(kind, label, data):
    source = {"type": "base64", "media_type": label, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def pdf(pages, padding=0):
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(72, 72)
    writer.add_metadata({"/Padding": "x" * padding})
    writer.write(file)
    return encoded("document", "application/pdf", file.getvalue())


def padded(size):
    return encoded(
        "image", "image/png", base64.b64decode(picture()["source"]["data"]) + bytes(size)
    )
