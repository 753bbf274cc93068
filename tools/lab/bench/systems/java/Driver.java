import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintWriter;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.Scanner;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/**
 * Drives RocketMQ's Java client for rocketmq.go. A connection carries one line of request, and one of reply:
 * "ok" and numbers, or "error" and why. Arguments: PORT NAMESERVER BROKER_NAME NOISE_FILE [MASTER [SLAVE...]].
 */
public final class Driver {
    private final DefaultMQAdminExt admin = new DefaultMQAdminExt(30_000);
    private final String brokerName;
    private final String[] brokers;
    private final Loops loops;

    private Driver(String[] args) throws Exception {
        brokerName = args[2];
        brokers = Arrays.copyOfRange(args, 4, args.length);
        admin.setNamesrvAddr(args[1]);
        admin.start();
        loops = new Loops(args[1], brokerName, Files.readAllBytes(Path.of(args[3])));
    }

    public static void main(String[] args) {
        try {
            Driver driver = new Driver(args);
            try (ServerSocket listener = new ServerSocket(Integer.parseInt(args[0]), 1, InetAddress.getByName("127.0.0.1"))) {
                while (true) {
                    driver.serve(listener.accept());
                }
            }
        } catch (Exception e) {
            e.printStackTrace();
            System.exit(1);
        }
    }

    private void serve(Socket socket) throws IOException {
        try (socket; PrintWriter out = new PrintWriter(socket.getOutputStream())) {
            String request = new BufferedReader(new InputStreamReader(socket.getInputStream())).readLine();
            if (request == null) {
                return;
            }
            try {
                out.println("ok " + answer(new Scanner(request)));
            } catch (Exception e) {
                e.printStackTrace();
                out.println("error " + e.toString().replace('\n', ' '));
            }
        }
    }

    private String answer(Scanner in) throws Exception {
        return switch (in.next()) {
            case "send" -> loops.send(Loops.Job.read(in));
            case "call" -> loops.call(Loops.Job.read(in), in.nextInt());
            case "consume" -> loops.consume(Loops.Job.read(in));
            case "relay" -> loops.relay(Loops.Job.read(in), in.nextLong());
            case "ready" -> ready();
            case "create" -> create(in.next(), in.nextInt());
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

    /** A BatchCQ topic stores a batch as one record, with one entry in its queue. */
    private String create(String topic, int queues) throws Exception {
        TopicConfig config = new TopicConfig(topic, queues, queues);
        config.setAttributes(new HashMap<>(Map.of("+queue.type", "BatchCQ")));
        for (String broker : brokers) { // a slave would learn of it only a minute later
            admin.createAndUpdateTopicConfig(broker, config);
        }
        return "";
    }

    private String stored(String topic, int queues) throws Exception {
        loops.findRoutes(topic);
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
