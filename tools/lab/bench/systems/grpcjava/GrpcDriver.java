import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Scanner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.PushConsumer;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.Message;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.message.MessageView;

/**
 * Drives RocketMQ 5's gRPC client for grpc.go. It has no batches: each message is one call to send, and one to
 * acknowledge. Arguments: PORT NOISE_FILE ENDPOINT.
 */
public final class GrpcDriver implements Client {
    private static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
    /** So many sends or acknowledgements are under way. RocketMQ refuses a larger receive. */
    private static final int IN_FLIGHT = 512, RECEIVE = 32;

    private final ClientConfiguration configuration;

    private GrpcDriver(String endpoint) {
        configuration = ClientConfiguration.newBuilder().setEndpoints(endpoint).enableSsl(false).setRequestTimeout(Duration.ofMillis(PATIENCE_MS)).build();
    }

    public static void main(String[] args) throws Exception {
        GrpcDriver driver = new GrpcDriver(args[2]);
        Requests.serve(args[0], args[1], driver, driver::answer);
    }

    private String answer(String verb, Scanner in) throws Exception {
        return switch (verb) {
            case "ready" -> "";
            case "handle" -> handle(Job.read(in, null));
            default -> throw new IllegalArgumentException("unknown request");
        };
    }

    @Override
    public boolean ordered() {
        return false;
    }

    @Override
    public Producer producer(Job job) throws Exception {
        var producer = PROVIDER.newProducerBuilder().setClientConfiguration(configuration).setTopics(job.topic()).setMaxAttempts(1).build();
        Window window = new Window(IN_FLIGHT);
        return new Producer() {
            @Override
            public Lane lane() {
                return (key, body) -> {
                    window.enter();
                    producer.sendAsync(message(job, key, body)).whenComplete((receipt, failure) -> window.leave(failure));
                };
            }

            @Override
            public void drain() throws Exception {
                window.drain();
            }

            @Override
            public void call(byte[] body) throws Exception {
                producer.send(message(job, null, body));
            }

            @Override
            public void close() {
                closeMeanwhile(producer);
            }
        };
    }

    private static Message message(Job job, String key, byte[] body) {
        MessageBuilder builder = PROVIDER.newMessageBuilder().setTopic(job.topic()).setBody(body);
        return (key == null ? builder : builder.setKeys(key)).build();
    }

    /** A message counts once its acknowledgement has its answer. */
    @Override
    public AutoCloseable read(Job job, Reading reading) throws Exception {
        SimpleConsumer consumer = PROVIDER.newSimpleConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(job.topic())
            .setAwaitDuration(Duration.ofSeconds(5)).setSubscriptionExpressions(Map.of(job.topic(), FilterExpression.SUB_ALL)).build();
        for (int i = 0; i < IN_FLIGHT / RECEIVE; i++) {
            new Thread(() -> {
                try {
                    while (!reading.isDone()) {
                        List<MessageView> messages = consumer.receive(RECEIVE, Duration.ofMinutes(10));
                        long tally = messages.stream().mapToLong(m -> tallyOf(reading, m)).sum();
                        CompletableFuture.allOf(messages.stream().map(consumer::ackAsync).toArray(CompletableFuture[]::new)).get();
                        reading.add(tally);
                    }
                } catch (Exception e) {
                    reading.fail(e);
                }
            }).start();
        }
        return () -> closeMeanwhile(consumer);
    }

    /**
     * Runs a push consumer with the default settings. It idles for a second first and reports no acknowledgement, so
     * it is timed from its first message to its last. It holds at most 1,024 that are not acknowledged.
     */
    private String handle(Job job) throws Exception {
        Reading reading = new Reading(job, body -> 0);
        AtomicLong start = new AtomicLong();
        PushConsumer consumer = PROVIDER.newPushConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(job.topic())
            .setSubscriptionExpressions(Map.of(job.topic(), FilterExpression.SUB_ALL)).setMessageListener(m -> {
                if (start.get() == 0) {
                    start.compareAndSet(0, System.nanoTime());
                }
                reading.add(tallyOf(reading, m));
                return ConsumeResult.SUCCESS;
            }).build();
        try {
            long tally = reading.await();
            return Reading.count(tally) + " " + (System.nanoTime() - start.get()) + " " + tally + " 0";
        } finally {
            closeMeanwhile(consumer);
        }
    }

    private static long tallyOf(Reading reading, MessageView m) {
        ByteBuffer shared = m.getBody();
        byte[] body = new byte[shared.remaining()];
        shared.get(body);
        return reading.tallyOf(0, m.getKeys().isEmpty() ? null : m.getKeys().iterator().next(), body);
    }

    /** A client that closes waits for its long polls, and meanwhile does no work. */
    private static void closeMeanwhile(AutoCloseable client) {
        new Thread(() -> {
            try {
                client.close();
            } catch (Exception e) {
                e.printStackTrace();
            }
        }).start();
    }
}
