import java.io.IOException;
import java.lang.reflect.Field;
import java.lang.reflect.Method;
import java.net.InetSocketAddress;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.broker.BrokerController;
import org.apache.rocketmq.broker.BrokerStartup;
import org.apache.rocketmq.store.DefaultMessageStore;
import org.apache.rocketmq.store.ha.DefaultHAService;

/**
 * RocketMQ's broker, with its replication port on loopback. No setting moves that port off the wildcard
 * address, and it gives the whole commit log to whoever connects. If a release renames the fields that are
 * changed here, the broker does not start.
 */
public final class LoopbackBroker {
    public static void main(String[] args) {
        try {
            BrokerController broker = BrokerStartup.createBrokerController(args);
            set(DefaultMessageStore.class, "haService", broker.getMessageStore(), new LoopbackReplication());
            BrokerStartup.start(broker);
            cleanEvery(Long.getLong("lab.cleanEveryMillis", 0), broker.getMessageStore());
        } catch (ReflectiveOperationException | RuntimeException e) {
            e.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    /** Unless millis is zero, runs the store's deletion of expired files, which itself begins only after a minute. */
    private static void cleanEvery(long millis, Object store) throws ReflectiveOperationException {
        if (millis == 0) {
            return;
        }
        Field field = DefaultMessageStore.class.getDeclaredField("cleanCommitLogService");
        field.setAccessible(true);
        Object cleaner = field.get(store);
        Method run = cleaner.getClass().getDeclaredMethod("run");
        run.setAccessible(true);
        Executors.newSingleThreadScheduledExecutor().scheduleWithFixedDelay(() -> {
            try {
                run.invoke(cleaner);
            } catch (ReflectiveOperationException e) {
                throw new IllegalStateException(e);
            }
        }, millis, millis, TimeUnit.MILLISECONDS);
    }

    private static final class LoopbackReplication extends DefaultHAService {
        @Override
        public void init(DefaultMessageStore store) throws IOException {
            super.init(store);
            int port = store.getMessageStoreConfig().getHaListenPort();
            set(AcceptSocketService.class, "socketAddressListen", acceptSocketService, new InetSocketAddress("127.0.0.1", port));
        }
    }

    private static void set(Class<?> type, String name, Object target, Object value) {
        try {
            Field field = type.getDeclaredField(name);
            field.setAccessible(true);
            field.set(target, value);
        } catch (ReflectiveOperationException e) {
            throw new IllegalStateException(e);
        }
    }
}
