import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.consumer.PullCallback;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.consumer.PullStatus;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** RocketMQ's remoting client. The pull consumer is deprecated, but it is the layer that the others are built on. */
@SuppressWarnings("deprecation")
final class RocketClient implements Client {
    private static final int BATCH_BYTES = 256 << 10, BUFFER_BYTES = 32 << 20, PULL_MESSAGES = 8192;

    private final DefaultMQProducer producer = new DefaultMQProducer("bench");
    private final DefaultMQPullConsumer consumer = new DefaultMQPullConsumer("bench");
    private final String brokerName;

    RocketClient(String nameServer, String brokerName) throws Exception {
        this.brokerName = brokerName;
        producer.setNamesrvAddr(nameServer);
        producer.setSendMsgTimeout(PATIENCE_MS);
        producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        producer.setRetryTimesWhenSendFailed(0);
        producer.setRetryTimesWhenSendAsyncFailed(0);
        // This gathers single messages, for the shortest time that it can. It leaves explicit batches alone.
        producer.setAutoBatch(Boolean.getBoolean("bench.gather"));
        producer.batchMaxDelayMs(1);
        producer.start();
        consumer.setNamesrvAddr(nameServer);
        consumer.start();
    }

    void findRoutes(String topic) throws Exception {
        producer.fetchPublishMessageQueues(topic);
        consumer.fetchSubscribeMessageQueues(topic);
    }

    /** Asynchronous sends may overtake each other. */
    @Override
    public boolean ordered() {
        return false;
    }

    @Override
    public Producer producer(Job job) {
        return new Sends(job);
    }

    private final class Sends extends Window implements Producer, SendCallback {
        private final Job job;
        private final AtomicLong turn = new AtomicLong();

        Sends(Job job) {
            super(job.prompt() ? 1 << 16 : 16);
            this.job = job;
        }

        /** Batches are built on every core, since the client encodes a batch on the thread that sends it. */
        @Override
        public int lanes() {
            return Runtime.getRuntime().availableProcessors();
        }

        @Override
        public Lane lane() {
            if (!job.prompt()) {
                return new Batches(this);
            }
            return (key, body) -> {
                enter();
                producer.send(new Message(job.topic(), body), this);
            };
        }

        int nextQueue() {
            return (int) (turn.getAndIncrement() % job.queues());
        }

        void send(List<Message> batch, int queue) throws Exception {
            enter();
            producer.send(batch, queue(job, queue), this);
        }

        @Override
        public void call(byte[] body) throws Exception {
            Exception failure = failureIn(producer.send(new Message(job.topic(), body)));
            if (failure != null) {
                throw failure;
            }
        }

        @Override
        public void onSuccess(SendResult result) {
            leave(failureIn(result));
        }

        @Override
        public void onException(Throwable e) {
            leave(e);
        }
    }

    /** The client reports a missed flush or a missed replica as a result, not as an exception. */
    private static Exception failureIn(SendResult result) {
        return result.getSendStatus() == SendStatus.SEND_OK ? null : new IllegalStateException("a send ended in " + result.getSendStatus());
    }

    /** Fills a batch for each queue. Without keys it fills one at a time. */
    private static final class Batches implements Lane {
        private final Sends sends;
        private final List<List<Message>> batches = new ArrayList<>();
        private final int batchSize;
        private int queue;

        Batches(Sends sends) {
            this.sends = sends;
            batchSize = Math.max(Math.min(BATCH_BYTES, BUFFER_BYTES / sends.lanes() / sends.job.queues()) / sends.job.size(), 1);
            while (batches.size() < sends.job.queues()) {
                batches.add(new ArrayList<>());
            }
            queue = sends.nextQueue();
        }

        @Override
        public void put(String key, byte[] body) throws Exception {
            Message m = new Message(sends.job.topic(), body);
            if (key != null) {
                m.setKeys(key);
                queue = sends.job.queueOf(key);
            }
            batches.get(queue).add(m);
            if (batches.get(queue).size() == batchSize) {
                sends.send(batches.set(queue, new ArrayList<>()), queue);
                queue = sends.nextQueue();
            }
        }

        @Override
        public void flush() throws Exception {
            for (queue = 0; queue < batches.size(); queue++) {
                if (!batches.get(queue).isEmpty()) {
                    sends.send(batches.get(queue), queue);
                }
            }
        }
    }

    /** Keeps a pull open on every queue, until the reading is done. */
    @Override
    public AutoCloseable read(Job job, Reading reading) {
        for (int queue = 0; queue < job.queues(); queue++) {
            pull(queue(job, queue), 0, reading);
        }
        return () -> {};
    }

    private void pull(MessageQueue queue, long offset, Reading reading) {
        if (reading.isDone()) {
            return;
        }
        try {
            consumer.pullBlockIfNotFound(queue, "*", offset, PULL_MESSAGES, new PullCallback() {
                @Override
                public void onSuccess(PullResult result) {
                    pull(queue, result.getNextBeginOffset(), reading);
                    if (result.getPullStatus() == PullStatus.FOUND) {
                        long tally = 0;
                        for (MessageExt m : result.getMsgFoundList()) {
                            tally += reading.tallyOf(queue.getQueueId(), m.getKeys(), m.getBody());
                        }
                        reading.add(tally);
                    }
                }

                @Override
                public void onException(Throwable e) {
                    reading.fail(e);
                }
            });
        } catch (Exception e) {
            reading.fail(e);
        }
    }

    private MessageQueue queue(Job job, int queue) {
        return new MessageQueue(job.topic(), brokerName, queue);
    }
}
