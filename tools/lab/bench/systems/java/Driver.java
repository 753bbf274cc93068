import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.Scanner;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.protocol.subscription.SubscriptionGroupConfig;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Drives RocketMQ's Java client for rocketmq.go. Arguments: PORT NAMESERVER BROKER_NAME NOISE_FILE [MASTER [SLAVE...]]. */
public final class Driver {
    private final DefaultMQAdminExt admin = new DefaultMQAdminExt(30_000);
    private final String brokerName;
    private final String[] brokers;
    private final RocketClient client;

    private Driver(String[] args) throws Exception {
        brokerName = args[2];
        brokers = Arrays.copyOfRange(args, 4, args.length);
        admin.setNamesrvAddr(args[1]);
        admin.start();
        client = new RocketClient(args[1], brokerName);
    }

    public static void main(String[] args) {
        try {
            Driver driver = new Driver(args);
            Requests.serve(args[0], args[3], driver.client, driver::answer);
        } catch (Exception e) {
            e.printStackTrace();
            System.exit(1);
        }
    }

    private String answer(String verb, Scanner in) throws Exception {
        return switch (verb) {
            case "ready" -> ready();
            case "create" -> create(in.next(), in.nextInt(), Map.of("+queue.type", "BatchCQ"));
            case "create-normal" -> create(in.next(), in.nextInt(), Map.of("+message.type", "NORMAL"));
            case "group" -> group(in.next());
            case "stored" -> stored(in.next(), in.nextInt());
            case "set" -> set(in.next(), in.next());
            default -> throw new IllegalArgumentException("unknown request");
        };
    }

    private String ready() throws Exception {
        var group = admin.examineBrokerClusterInfo().getBrokerAddrTable().get(brokerName);
        if (group == null || group.getBrokerAddrs().size() < brokers.length) {
            throw new IllegalStateException("not every broker has registered");
        }
        if (brokers.length > 1 && admin.getBrokerHAStatus(brokers[0]).getHaConnectionInfo().size() < brokers.length - 1) {
            throw new IllegalStateException("not every slave has connected");
        }
        return "";
    }

    /** A BatchCQ topic stores a batch as one record, with one entry in its queue. The proxy takes only topics that have a type. */
    private String create(String topic, int queues, Map<String, String> attributes) throws Exception {
        TopicConfig config = new TopicConfig(topic, queues, queues);
        config.setAttributes(new HashMap<>(attributes));
        for (String broker : brokers) { // a slave would learn of it only a minute later
            admin.createAndUpdateTopicConfig(broker, config);
        }
        return "";
    }

    /** The proxy lets no consumer start in a group that does not exist. */
    private String group(String name) throws Exception {
        SubscriptionGroupConfig config = new SubscriptionGroupConfig();
        config.setGroupName(name);
        admin.createAndUpdateSubscriptionGroupConfig(brokers[0], config);
        return "";
    }

    private String stored(String topic, int queues) throws Exception {
        client.findRoutes(topic);
        long stored = 0;
        for (int queue = 0; queue < queues; queue++) {
            stored += admin.maxOffset(new MessageQueue(topic, brokerName, queue));
        }
        return Long.toString(stored);
    }

    private String set(String key, String value) throws Exception {
        Properties change = new Properties();
        change.setProperty(key, value);
        for (String broker : brokers) {
            admin.updateBrokerConfig(broker, change);
        }
        return "";
    }
}
