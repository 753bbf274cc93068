/** A system's own client library, in its fastest use. */
interface Client {
    /** How long anything may take. */
    int PATIENCE_MS = 30_000;

    /** Is called before the timing begins. */
    Producer producer(Job job) throws Exception;

    /** Begins to give the topic's messages to reading, from their start. Closing the result ends that. */
    AutoCloseable read(Job job, Reading reading) throws Exception;

    /** Says whether a queue keeps the order in which messages were put. */
    boolean ordered();

    /** Sends to one topic. */
    interface Producer extends AutoCloseable {
        /** Returns how many threads should share a burst. */
        default int lanes() {
            return 1;
        }

        Lane lane();

        /** Returns once all that the lanes have sent is acknowledged. */
        void drain() throws Exception;

        /** Sends and waits. Many threads call it. */
        void call(byte[] body) throws Exception;

        @Override
        default void close() {}
    }

    /** One thread's way to send without waiting. In a prompt job it holds nothing back. */
    interface Lane {
        /** The key may be null. */
        void put(String key, byte[] body) throws Exception;

        /** Sends what was held back. */
        default void flush() throws Exception {}
    }
}
