import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.consumer.AckCallback;
import org.apache.rocketmq.client.consumer.AckResult;
import org.apache.rocketmq.client.consumer.AckStatus;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.PopCallback;
import org.apache.rocketmq.client.consumer.PopResult;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.protocol.header.PopMessageRequestHeader;

/** The scenes of mqadmin_test.go, which has made their topics. */
public final class Operator extends Assertions {
    static final String CLUSTER = System.getProperty("lab.cluster"), BROKER_A = System.getProperty("lab.a");
    static final String EVERYWHERE = " -c " + CLUSTER;
    static DefaultMQProducer producer;

    public static void main(String[] args) throws Exception {
        // The tool's timeouts are fixed, and a JVM's first connection may outlast them on a busy machine.
        Tool.until("topicList", "native");
        producer = new DefaultMQProducer("operator");
        producer.setInstanceName("operator");
        producer.setSendMsgTimeout(PATIENCE_MS);
        producer.start();
        Scenes.play(name -> {
            switch (name) {
                case "topics" -> topics();
                case "native" -> nativeGroups();
                case "settings" -> settings();
                case "stopped" -> stopped();
                case "pulled" -> pulled();
                case "popped" -> popped();
                case "batch-acked" -> batchAcked();
                default -> throw new IllegalArgumentException("no such scene");
            }
        });
    }

    static void topics() throws Exception {
        Tool.run("updateTopic -t made -r 2 -w 2 -o true -a +message.type=FIFO" + EVERYWHERE, "create topic to .* success.");
        Tool.refused("updateKvConfig -s other -k made -v 1", "stores no settings");
        Tool.refused("updateTopic -t made -r 2 -w 2 -a +cleanup.policy=COMPACTION" + EVERYWHERE, "no attribute but");
        Tool.until("topicStatus -t made", "a 0 0 0", "a 1 0 0", "b 0 0 0", "b 1 0 0");
        Tool.run("clusterList", CLUSTER + " a 0 \\S+ Perigee_.* true", CLUSTER + " b 0 \\S+ Perigee_.* true");
        Tool.run("topicList", "made", "%RETRY%natives");
        Tool.run("topicRoute -t made", ".*\"readQueueNums\": ?2.*");
        Tool.run("deleteTopic -t made" + EVERYWHERE, "delete topic .* from NameServer success.");
        Tool.refused("topicStatus -t made", "no such topic");
    }

    /** Of the topic's 10 messages, group natives has read none and has a member, and group workers has finished 3 and holds 2. */
    static void nativeGroups() throws Exception {
        Tool.run("topicStatus -t native", "b 0 0 10 20\\d\\d-.*");
        Tool.run("topicList -c", CLUSTER + " native natives", CLUSTER + " native workers");
        Tool.run("consumerProgress -g natives", "native b 0 10 0 10 0 N/A", "Consume Diff Total: 10");
        Tool.run("consumerProgress -g workers -t native", "native b 0 10 3 7 2 20\\d\\d-.*");
        Tool.run("consumerProgress", "natives 1 HIGHER_VERSION PUSH CLUSTERING 0 10", "workers 0 OFFLINE 0 7");
        // The topic is on broker group b alone.
        Tool.run("consumerConnection -g natives -b " + BROKER_A, "idler N/A OTHER HIGHER_VERSION", "native red \\|\\| white");
        Tool.refused("consumerConnection -g workers", "no running member");
        Tool.refused("resetOffsetByTime -g workers -t native -s now -f false", "would skip messages");
        Tool.run("resetOffsetByTime -g workers -t native -s 0 -f false", "b 0 0");
        Tool.run("skipAccumulatedMessage -g natives -t native", "b 0 10");
        Tool.refused("deleteSubGroup -g natives" + EVERYWHERE, "has running members");
        Tool.run("deleteSubGroup -g workers" + EVERYWHERE, "delete subscription group .* success.");
    }

    static void settings() throws Exception {
        String policy = "{\"type\":\"EXPONENTIAL\",\"exponentialRetryPolicy\":{\"initial\":100,\"max\":1000,\"multiplier\":3}}";
        Tool.run("updateSubGroup -g fifo -o true -r 5 -s false -p " + policy + EVERYWHERE, "create subscription group to .* success.");
        Tool.refused("updateSubGroup -g fifo -q 0 -b " + BROKER_A, "without retry queues");
        Tool.run("getConsumerConfig -g fifo", "=+" + CLUSTER + ":a=+", "=+" + CLUSTER + ":b=+", "consumeEnable = false", "consumeMessageOrderly = true",
            "retryMaxTimes = 5", "groupRetryPolicy = .*\\[100, 300, 900, 1000].*");
        Tool.run("updateSubGroup -g plain -o true -r 5 -s false -p " + policy + EVERYWHERE);
        Tool.run("updateSubGroup -g plain" + EVERYWHERE);
    }

    static void stopped() {
        Tool.run("resetOffsetByTime -g stopped -t stopped -s 0 -q 0 -o 7 -b " + BROKER_A);
        Tool.run("consumerProgress -g stopped", "stopped a 0 10 7 3 0 .*");
    }

    /** Starts a consumer that leaves rebalancing to the broker, and fails each message whose body is "poison". */
    static DefaultMQPushConsumer listen(String name, String instance, List<MessageExt> got) throws Exception {
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(name);
        consumer.setInstanceName(name + instance);
        consumer.setClientRebalance(false);
        consumer.setPersistConsumerOffsetInterval(500);
        consumer.subscribe(name, "wanted");
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            got.addAll(messages);
            return body(messages.get(0)).equals("poison") ? ConsumeConcurrentlyStatus.RECONSUME_LATER : ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        return consumer;
    }

    static String body(Message m) {
        return new String(m.getBody());
    }

    static SendResult send(String topic, String tag, String body) throws Exception {
        return producer.send(new Message(topic, tag, "key-" + body, body.getBytes()));
    }

    static List<Integer> attemptsAtPoison(List<MessageExt> got) {
        return got.stream().filter(m -> body(m).equals("poison")).map(MessageExt::getReconsumeTimes).toList();
    }

    static void retryTwice(String group) {
        Tool.run("updateSubGroup -g " + group + " -r 2 -p {\"type\":\"CUSTOMIZED\",\"customizedRetryPolicy\":{\"next\":[50]}}" + EVERYWHERE);
    }

    static void pulled() throws Exception {
        retryTwice("pulled");
        List<MessageExt> got = new CopyOnWriteArrayList<>();
        listen("pulled", "-one", got);
        SendResult sent = send("pulled", "wanted", "first");
        send("pulled", "wanted", "poison");
        await("every attempt", () -> got.size() >= 4);
        equal(List.of(0, 1, 2), attemptsAtPoison(got));
        Tool.until("consumerProgress -g pulled", "Consume Diff Total: 0");
        Tool.run("consumerConnection -g pulled", "\\S+@pulled-one 127.0.0.1:\\d+ JAVA V5_5_0", "pulled wanted", "ConsumeFromWhere: CONSUME_FROM_LAST_OFFSET");
        Tool.run("topicStatus -t %DLQ%pulled", "[ab] 0 \\d+ \\d+ 20\\d\\d-.*");

        String[] shown = {"Keys: \\[key-first]", ".*consumerGroup=pulled, trackType=CONSUMED,.*"};
        String at = " -b " + sent.getMessageQueue().getBrokerName() + " -i " + sent.getMessageQueue().getQueueId() + " -o " + sent.getQueueOffset();
        Tool.run("queryMsgByKey -t pulled -k key-first", sent.getMsgId() + " \\d \\d.*");
        for (String query : List.of("Id -i " + sent.getOffsetMsgId(), "UniqueKey -i " + sent.getMsgId(), "Offset" + at)) {
            for (String line : Tool.run("queryMsgBy" + query + " -t pulled", shown)) {
                if (line.startsWith("Message Body Path: ")) {
                    Path file = Path.of(line.substring(line.indexOf('/')));
                    equal("first", Files.readString(file));
                    Files.delete(file);
                }
            }
        }
        Tool.run("resetOffsetByTime -g pulled -t pulled -s 0", "a 0 0", "b 0 0");
        await("the first message to come again", () -> got.stream().filter(m -> body(m).equals("first")).count() == 2);
    }

    static void popped() throws Exception {
        retryTwice("popped");
        Tool.run("setConsumeMode -g popped -t popped -m POP -q 8" + EVERYWHERE, "set consume mode to .* success.");
        List<String> wanted = new ArrayList<>(IntStream.range(0, 40).mapToObj(i -> "m" + i).toList());
        List<MessageExt> got = new CopyOnWriteArrayList<>();
        listen("popped", "-one", got);
        listen("popped", "-two", got);
        for (String body : wanted) {
            send("popped", "wanted", body);
            send("popped", "other", body);
        }
        send("popped", "wanted", "poison");
        wanted.addAll(List.of("poison", "poison", "poison"));
        await("every message", () -> got.size() >= wanted.size());
        Tool.until("consumerProgress -g popped", "Consume Diff Total: 0");
        equal(wanted.stream().sorted().toList(), got.stream().map(Operator::body).sorted().toList());
        equal(List.of(0, 1, 2), attemptsAtPoison(got));
        Tool.until("consumerConnection -g popped", "\\S+@popped-one .* JAVA .*", "\\S+@popped-two .* JAVA .*", "ConsumeType: CONSUME_POP");
    }

    /** The push consumer sends no batch of acknowledgements, so this calls the client's lower layer. */
    static void batchAcked() throws Exception {
        String name = "batch-acked";
        for (int i = 0; i < 5; i++) {
            send(name, "wanted", "m" + i);
        }
        MQClientAPIImpl api = producer.getDefaultMQProducerImpl().getMqClientFactory().getMQClientAPIImpl();
        PopMessageRequestHeader request = new PopMessageRequestHeader();
        request.setConsumerGroup(name);
        request.setTopic(name);
        request.setQueueId(-1);
        request.setMaxMsgNums(32);
        request.setInvisibleTime(600_000);
        request.setPollTime(10_000);
        CompletableFuture<PopResult> popped = new CompletableFuture<>();
        api.popMessageAsync("a", BROKER_A, request, PATIENCE_MS, new PopCallback() {
            public void onSuccess(PopResult result) {
                popped.complete(result);
            }

            public void onException(Throwable failure) {
                popped.completeExceptionally(failure);
            }
        });
        List<String> handles = popped.get().getMsgFoundList().stream().map(m -> m.getProperty("POP_CK")).toList();
        equal(5, handles.size());
        CompletableFuture<AckResult> acked = new CompletableFuture<>();
        api.batchAckMessageAsync(BROKER_A, PATIENCE_MS, new AckCallback() {
            public void onSuccess(AckResult result) {
                acked.complete(result);
            }

            public void onException(Throwable failure) {
                acked.completeExceptionally(failure);
            }
        }, name, name, handles.subList(1, 5));
        equal(AckStatus.OK, acked.get().getStatus());
        Tool.run("consumerProgress -g " + name, name + " a 0 5 4 1 1 .*");
    }
}
