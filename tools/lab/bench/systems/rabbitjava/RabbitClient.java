import com.rabbitmq.stream.ConfirmationHandler;
import com.rabbitmq.stream.ConfirmationStatus;
import com.rabbitmq.stream.Consumer;
import com.rabbitmq.stream.Environment;
import com.rabbitmq.stream.Message;
import com.rabbitmq.stream.MessageBuilder;
import com.rabbitmq.stream.MessageHandler;
import com.rabbitmq.stream.OffsetSpecification;
import com.rabbitmq.stream.ProducerBuilder;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicLong;

/** RabbitMQ's stream client, with a stream for each queue. A key travels as the message's id. */
final class RabbitClient implements Client {
    private static final int SUB_ENTRY_BYTES = 64 << 10, SUB_ENTRIES = 4, BUFFER_BYTES = 32 << 20;
    /** Messages without keys go to one stream until it has had this many bytes, so that its batches fill. */
    private static final int TURN_BYTES = 1 << 20;
    /** How many chunks a consumer asks for ahead. */
    private static final int CREDITS = 10;

    private final Environment environment;

    RabbitClient(Environment environment) {
        this.environment = environment;
    }

    static String stream(String topic, int queue) {
        return topic + "-" + queue;
    }

    @Override
    public boolean ordered() {
        return true;
    }

    @Override
    public Producer producer(Job job) {
        return new Sends(job);
    }

    private final class Sends implements Producer, Lane, ConfirmationHandler {
        private final Job job;
        private final List<com.rabbitmq.stream.Producer> streams = new ArrayList<>();
        private final AtomicLong calls = new AtomicLong();
        private final Semaphore answered = new Semaphore(0);
        private final int turn;
        private int put;
        private volatile Exception failure;

        Sends(Job job) {
            this.job = job;
            turn = TURN_BYTES / job.size();
            for (int queue = 0; queue < job.queues(); queue++) {
                ProducerBuilder builder = environment.producerBuilder().stream(stream(job.topic(), queue));
                if (!job.prompt()) {
                    // The broker stores a sub-entry as it came.
                    builder.subEntrySize(SUB_ENTRY_BYTES / job.size()).batchSize(SUB_ENTRIES)
                        .maxUnconfirmedMessages(BUFFER_BYTES / job.queues() / job.size());
                }
                streams.add(builder.build());
            }
        }

        @Override
        public Lane lane() {
            return this;
        }

        @Override
        public void put(String key, byte[] body) {
            send(key == null ? put / turn % job.queues() : job.queueOf(key), key, body, this);
            put++;
        }

        private void send(int queue, String key, byte[] body, ConfirmationHandler then) {
            var stream = streams.get(queue);
            MessageBuilder builder = stream.messageBuilder().addData(body);
            if (key != null) {
                builder.properties().messageId(key);
            }
            stream.send(builder.build(), then);
        }

        @Override
        public void handle(ConfirmationStatus status) {
            if (!status.isConfirmed()) {
                failure = refusal(status);
            }
            answered.release();
        }

        @Override
        public void drain() throws Exception {
            if (!answered.tryAcquire(put, 2 * PATIENCE_MS, TimeUnit.MILLISECONDS)) {
                throw new TimeoutException("sends have no result");
            }
            if (failure != null) {
                throw failure;
            }
        }

        @Override
        public void call(byte[] body) throws Exception {
            CompletableFuture<ConfirmationStatus> answer = new CompletableFuture<>();
            send((int) (calls.getAndIncrement() / turn % job.queues()), null, body, answer::complete);
            ConfirmationStatus status = answer.get(); // the client has a timeout of its own
            if (!status.isConfirmed()) {
                throw refusal(status);
            }
        }

        @Override
        public void close() {
            streams.forEach(com.rabbitmq.stream.Producer::close);
        }
    }

    private static Exception refusal(ConfirmationStatus status) {
        return new IllegalStateException("a send ended in code " + status.getCode());
    }

    @Override
    public AutoCloseable read(Job job, Reading reading) {
        List<Consumer> consumers = new ArrayList<>();
        for (int queue = 0; queue < job.queues(); queue++) {
            consumers.add(environment.consumerBuilder().stream(stream(job.topic(), queue)).offset(OffsetSpecification.first())
                .flow().initialCredits(CREDITS).builder().messageHandler(handler(queue, reading)).build());
        }
        return () -> consumers.forEach(Consumer::close);
    }

    private static MessageHandler handler(int queue, Reading reading) {
        return (context, message) -> reading.add(reading.tallyOf(queue, keyOf(message), message.getBodyAsBinary()));
    }

    private static String keyOf(Message message) {
        return message.getProperties() == null ? null : message.getProperties().getMessageIdAsString();
    }
}
