import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CountDownLatch;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.StaticSessionCredentialsProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.FilterExpressionType;
import org.apache.rocketmq.client.apis.consumer.MessageListener;
import org.apache.rocketmq.client.apis.consumer.PushConsumer;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.SendReceipt;
import org.apache.rocketmq.client.apis.producer.Transaction;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;

/** One scene, whose name is also that of its topic and its group. TLS is on, as it is by default. */
public final class Scenarios extends Assertions {
    private static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
    private static final Duration LONG = Duration.ofMinutes(5);
    private static final int KEYS = 8;

    private final String name;
    private ClientConfiguration configuration = at("lab.endpoints").build();

    private Scenarios(String name) {
        this.name = name;
    }

    public static void main(String[] args) {
        Scenes.play(name -> new Scenarios(name).play());
    }

    private void play() throws Exception {
        switch (name) {
            case "simple" -> simple();
            case "auto-created" -> autoCreated();
            case "cross-over" -> crossOver();
            case "filters" -> filters();
            case "timers" -> timers();
            case "transactions" -> transactions();
            case "retries", "fifo-retries" -> retries();
            case "slow" -> slow();
            case "quota" -> quota();
            case "signed" -> signed();
            case "traffic" -> traffic();
            default -> throw new IllegalArgumentException(name);
        }
    }

    /** A loaded machine needs more than the default of 3 s. */
    private static org.apache.rocketmq.client.apis.ClientConfigurationBuilder at(String property) {
        return ClientConfiguration.newBuilder().setEndpoints(System.getProperty(property)).setRequestTimeout(Duration.ofSeconds(30));
    }

    private Producer producer() throws ClientException {
        return PROVIDER.newProducerBuilder().setClientConfiguration(configuration).setTopics(name).build();
    }

    private SimpleConsumer consumer(String group, FilterExpression filter) throws ClientException {
        return PROVIDER.newSimpleConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(group)
            .setAwaitDuration(Duration.ofSeconds(1)).setSubscriptionExpressions(Map.of(name, filter)).build();
    }

    private PushConsumer push(MessageListener listener) throws ClientException {
        return PROVIDER.newPushConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(name).setConsumptionThreadCount(4)
            .setSubscriptionExpressions(Map.of(name, FilterExpression.SUB_ALL)).setMessageListener(listener).build();
    }

    private MessageBuilder message(String body) {
        return PROVIDER.newMessageBuilder().setTopic(name).setBody(body.getBytes(StandardCharsets.UTF_8));
    }

    private static String body(MessageView m) {
        return StandardCharsets.UTF_8.decode(m.getBody()).toString();
    }

    private static List<MessageView> take(SimpleConsumer consumer, int count) throws Exception {
        List<MessageView> got = new ArrayList<>();
        await(count + " messages", () -> {
            got.addAll(consumer.receive(16, LONG));
            return got.size() >= count;
        });
        return got;
    }

    private static List<String> bodies(List<MessageView> messages) {
        return messages.stream().map(Scenarios::body).sorted().toList();
    }

    private void simple() throws Exception {
        Producer producer = producer();
        SendReceipt receipt = producer.send(message("one").setTag("paid").setKeys("a", "b").addProperty("note", "\u00e9").build());
        SimpleConsumer consumer = consumer(name, FilterExpression.SUB_ALL);
        MessageView first = take(consumer, 1).get(0);
        equal(List.of(receipt.getMessageId(), "one", "paid", List.of("a", "b"), Map.of("note", "\u00e9"), 1), List.of(first.getMessageId(),
            body(first), first.getTag().get(), List.copyOf(first.getKeys()), first.getProperties(), first.getDeliveryAttempt()));
        consumer.changeInvisibleDuration(first, Duration.ofMillis(100));
        MessageView again = take(consumer, 1).get(0);
        equal(List.of(receipt.getMessageId(), 2), List.of(again.getMessageId(), again.getDeliveryAttempt()));
        fails("40013", () -> {
            consumer.ack(first);
            return "an acknowledgement";
        });
        consumer.ack(again);

        String large = "x".repeat(4 << 20);
        producer.send(message(large).build());
        MessageView last = take(consumer, 1).get(0);
        check(large.equals(body(last)), "the largest body has changed");
        consumer.ack(last);
    }

    private void autoCreated() throws Exception {
        SimpleConsumer consumer = consumer(name, FilterExpression.SUB_ALL);
        equal(List.of(), consumer.receive(1, LONG));
        producer().send(message("first").build());
        equal(List.of("first"), bodies(take(consumer, 1)));
    }

    private void crossOver() throws Exception {
        MessageView m = take(consumer(name, FilterExpression.SUB_ALL), 1).get(0);
        equal(List.of("", "customer", List.of("customer", "k1"), Map.of("note", "first", "empty", "", "PERIGEE_OMITTED", "note binary")),
            List.of(body(m), m.getMessageGroup().get(), List.copyOf(m.getKeys()), m.getProperties()));
        producer().send(message("from Java").setMessageGroup("shop").setKeys("k2").setTag("answered").addProperty("note", "back").build());
    }

    private void filters() throws Exception {
        Producer producer = producer();
        for (String tag : List.of("A", "B", "C")) {
            producer.send(message(tag).setTag(tag).addProperty("n", tag.equals("C") ? "10" : "1").build());
        }
        equal(List.of("A", "B"), bodies(take(consumer(name, new FilterExpression("A || B")), 2)));
        equal(List.of("C"), bodies(take(consumer("by-sql", new FilterExpression("n > 5", FilterExpressionType.SQL92)), 1)));
        fails("filter", () -> consumer(name, new FilterExpression("C")).receive(1, LONG));
        fails("filter", () -> consumer(name, FilterExpression.SUB_ALL).receive(1, LONG));
        fails("40010", () -> consumer("bad-sql", new FilterExpression("n >", FilterExpressionType.SQL92)).receive(1, LONG));
    }

    private void timers() throws Exception {
        Producer producer = producer();
        SendReceipt never = producer.send(message("recalled").setDeliveryTimestamp(System.currentTimeMillis() + LONG.toMillis()).build());
        fails("40000", () -> producer.recallMessage("cross-over", never.getRecallHandle()));
        equal(never.getMessageId(), producer.recallMessage(name, never.getRecallHandle()).getMessageId());
        long due = System.currentTimeMillis() + 1000;
        SendReceipt soon = producer.send(message("due").setDeliveryTimestamp(due).build());
        MessageView m = take(consumer(name, FilterExpression.SUB_ALL), 1).get(0);
        check(System.currentTimeMillis() >= due, "the message came early");
        equal(List.of("due", due), List.of(body(m), m.getDeliveryTimestamp().get()));
        fails("40000", () -> producer.recallMessage(name, soon.getRecallHandle()));
    }

    private void transactions() throws Exception {
        Producer producer = PROVIDER.newProducerBuilder().setClientConfiguration(configuration).setTopics(name).setTransactionChecker(
            m -> body(m).contains("commit") ? TransactionResolution.COMMIT : TransactionResolution.ROLLBACK).build();
        for (String body : List.of("commit", "rollback", "later commit", "later rollback")) {
            Transaction transaction = producer.beginTransaction();
            producer.send(message(body).build(), transaction);
            switch (body) {
                case "commit" -> transaction.commit();
                case "rollback" -> transaction.rollback();
                default -> { }
            }
        }
        equal(List.of("commit", "later commit"), bodies(take(consumer(name, FilterExpression.SUB_ALL), 2)));
    }

    /** The group allows two retries. */
    private void retries() throws Exception {
        Producer producer = producer();
        boolean fifo = name.startsWith("fifo");
        for (String body : List.of("poison", "next")) {
            producer.send((fifo ? message(body).setMessageGroup("k") : message(body)).build());
        }
        List<String> calls = new CopyOnWriteArrayList<>();
        push(m -> {
            calls.add(body(m) + m.getDeliveryAttempt());
            return body(m).equals("poison") ? ConsumeResult.FAILURE : ConsumeResult.SUCCESS;
        });
        await("four calls", () -> calls.size() >= 4);
        if (!fifo) {
            check(calls.remove("next1") && calls.add("next1"), "got " + calls);
        }
        equal(List.of("poison1", "poison2", "poison3", "next1"), calls);
    }

    /** The topic may be sent and read at 8 KiB a second. What follows a message waits until that is paid for. */
    private void quota() throws Exception {
        Producer producer = producer();
        SimpleConsumer consumer = consumer(name, FilterExpression.SUB_ALL);
        String body = "x".repeat(8 << 10);
        long start = System.nanoTime();
        for (int i = 0; i < 4; i++) {
            producer.send(message(body).build());
        }
        long sent = System.nanoTime();
        for (int i = 0; i < 4; i++) {
            await("a message", () -> consumer.receive(1, LONG).size() == 1);
        }
        long received = System.nanoTime(), least = Duration.ofSeconds(2).toNanos();
        check(sent - start > least && received - sent > least, "sending took " + (sent - start) + " ns, and receiving " + (received - sent));
    }

    /** A call outlasts the lease that its message came with. */
    private void slow() throws Exception {
        producer().send(message("slow").build());
        List<Integer> attempts = new CopyOnWriteArrayList<>();
        CountDownLatch done = new CountDownLatch(1);
        push(m -> {
            attempts.add(m.getDeliveryAttempt());
            try {
                Thread.sleep(33_000);
            } catch (InterruptedException e) {
                return ConsumeResult.FAILURE;
            }
            done.countDown();
            return ConsumeResult.SUCCESS;
        });
        done.await();
        equal(List.of(1), attempts);
    }

    private void signed() throws Exception {
        var user = new StaticSessionCredentialsProvider("signed", System.getProperty("lab.secret"));
        configuration = at("lab.secure").setCredentialProvider(user).build();
        transactions();
        fails("40300", () -> producer().send(message("x").setTopic("forbidden").build()));
        fails("40100", () -> new Scenarios(name).as(new StaticSessionCredentialsProvider("signed", "a wrong secret, but long")).producer());
    }

    private Scenarios as(StaticSessionCredentialsProvider user) {
        configuration = at("lab.secure").setCredentialProvider(user).build();
        return this;
    }

    /** It sends until the test makes a file. A message may come again, but none may come before one that was sent earlier. */
    private void traffic() throws Exception {
        configuration = at("lab.traffic").build();
        Map<String, Integer> next = new ConcurrentHashMap<>();
        Set<String> faults = ConcurrentHashMap.newKeySet();
        push(m -> {
            int n = Integer.parseInt(body(m));
            next.compute(m.getMessageGroup().get(), (key, before) -> {
                int wanted = before == null ? 0 : before;
                if (n > wanted) {
                    faults.add(key + " got " + n + " before " + wanted);
                }
                return Math.max(wanted, n + 1);
            });
            return ConsumeResult.SUCCESS;
        });
        Producer producer = producer();
        int rounds = 0;
        for (; !Files.exists(Path.of(System.getProperty("lab.stop"))); rounds++) {
            for (int key = 0; key < KEYS; key++) {
                var m = message(String.valueOf(rounds)).setMessageGroup("key" + key).build();
                await("a send", () -> {
                    try {
                        return producer.send(m) != null;
                    } catch (ClientException | RuntimeException e) {
                        return false;
                    }
                });
            }
            Thread.sleep(100);
        }
        int sent = rounds;
        await("every message", () -> next.size() == KEYS && next.values().stream().allMatch(n -> n == sent));
        equal(Set.of(), faults);
    }
}
