"""The Flower ClientApp. It imports torch only when it does the work itself."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from client_app.hosting import worker

app = ClientApp()


@app.train()
@app.evaluate()
@app.query("describe")
@app.query("exchange")
@app.query("calibrate")
@app.query("close")
def handle(message: Message, context: Context) -> Message:
    result = worker.work(message.metadata.message_type, message.content, dict(context.node_config))
    return worker.reply_to(message, result)
