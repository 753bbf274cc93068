import com.rabbitmq.stream.Consumer;
import com.rabbitmq.stream.ConsumerFlowStrategy;
import com.rabbitmq.stream.Environment;
import com.rabbitmq.stream.NoOffsetException;
import com.rabbitmq.stream.OffsetSpecification;
import com.rabbitmq.stream.StreamCreator.LeaderLocator;
import com.rabbitmq.stream.impl.Client.ClientParameters;
import java.time.Duration;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;

/** Drives RabbitMQ's stream client for rabbitmq.go. Arguments: PORT NOISE_FILE BROKER_PORT REPLICAS. */
public final class RabbitDriver {
    private static final String HOST = "127.0.0.1";

    private final Environment environment;
    /** Only the client's lower layer tells a stream's replicas. */
    private final com.rabbitmq.stream.impl.Client connection;
    private final int replicas;

    /** There are no heartbeats, since this process is stopped between its turns. */
    private RabbitDriver(int port, int replicas) {
        this.replicas = replicas;
        environment = Environment.builder().host(HOST).port(port).requestedHeartbeat(Duration.ZERO)
            .rpcTimeout(Duration.ofMillis(Client.PATIENCE_MS)).build();
        connection = new com.rabbitmq.stream.impl.Client(new ClientParameters().host(HOST).port(port).requestedHeartbeat(Duration.ZERO));
    }

    public static void main(String[] args) {
        try {
            RabbitDriver driver = new RabbitDriver(Integer.parseInt(args[2]), Integer.parseInt(args[3]));
            Requests.serve(args[0], args[1], new RabbitClient(driver.environment), driver::answer);
        } catch (Exception e) {
            e.printStackTrace();
            System.exit(1);
        }
    }

    private String answer(String verb, Scanner in) throws Exception {
        if (verb.equals("ready")) {
            return "";
        }
        String topic = in.next();
        List<String> streams = IntStream.range(0, in.nextInt()).mapToObj(queue -> RabbitClient.stream(topic, queue)).toList();
        long stored = 0;
        for (String stream : streams) {
            switch (verb) {
                case "create" -> environment.streamCreator().name(stream).leaderLocator(LeaderLocator.BALANCED).create();
                case "replicated" -> requireReplicas(stream);
                case "stored" -> stored += end(stream);
                case "delete" -> environment.deleteStream(stream);
                default -> throw new IllegalArgumentException("unknown request");
            }
        }
        return Long.toString(stored);
    }

    private void requireReplicas(String stream) {
        var members = connection.metadata(stream).get(stream);
        if (members.getLeader() == null || 1 + members.getReplicas().size() != replicas) {
            throw new IllegalStateException(stream + " lacks a leader or a replica");
        }
    }

    /** The broker tells only where the last chunk begins, so this reads that chunk. */
    private long end(String stream) throws Exception {
        long last;
        try {
            last = environment.queryStreamStats(stream).committedChunkId();
        } catch (NoOffsetException empty) {
            return 0;
        }
        CompletableFuture<Long> end = new CompletableFuture<>();
        ConsumerFlowStrategy oneChunk = new ConsumerFlowStrategy() {
            @Override
            public int initialCredits() {
                return 1;
            }

            @Override
            public MessageProcessedCallback start(Context chunk) {
                end.complete(chunk.chunkId() + chunk.messageCount());
                return message -> {};
            }
        };
        try (Consumer consumer = environment.consumerBuilder().stream(stream).offset(OffsetSpecification.offset(last))
            .flow().strategy(oneChunk).builder().messageHandler((context, message) -> {}).build()) {
            return end.get(Client.PATIENCE_MS, TimeUnit.MILLISECONDS);
        }
    }
}
